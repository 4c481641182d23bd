//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestAClaimUnderAWriterIsExportedAndImported(t *testing.T) {
	for name, parameters := range map[string]map[string]string{
		"soft": {"pathPattern": "{{ .PVC.Namespace }}/{{ .PVC.Name }}/{{ .PVC.UID }}"},
		"hard": {"sizeLimit": "hard"},
	} {
		t.Run(name, func(t *testing.T) {
			s := parallel(t)
			admin, nodes, class := asAdmin(t, s), s.SharedNodes(2), s.CreateClass(harness.Parameters(parameters))
			s.CreateClaim("data", harness.Class(class), harness.Size("64Mi"))
			// At any one instant, first has as many lines as second, or one more.
			s.RunPod("data", harness.Mount("data"), harness.On(nodes[0]),
				harness.Script(`while :; do echo >>/data/first; echo >>/data/second; sleep 0.01; done`))
			s.Exec("data",
				`cd /data; until [ -s second ]; do sleep 0.1; done
				mkdir -m 2750 sub; head -c 9999999 /dev/urandom >sub/random
				chown 12:34 sub/random; chmod 4711 sub/random; ln sub/random sub/twin
				ln -s random sub/link; mkfifo sub/fifo; chown 56:78 . sub`)
			const fingerprint = `cd "/$1"; stat -c '%a %u %g' .; ` +
				`find sub | sort | xargs stat -c '%N %F %a %u %g %h %Y'; md5sum sub/link`
			before := s.Exec("data", fingerprint, "data")

			file := t.TempDir() + "/data.tar.gz"
			_, err := s.Plugin("export", "pvc/data", "-n", s.Namespace, "-f", file)
			s.Must(err)
			listing, err := exec.Command("tar", "-tzf", file).CombinedOutput()
			s.Must(err)
			contains(t, "tar's listing", string(listing), "./sub/random\n")

			importing := admin.with("--filename", file, "--class", class, "--node", nodes[1].Name)
			importing.refuses("never writes over", "import", "data", "--yes")
			importing.refuses("pass --yes", "import", "copy")
			importing.refuses("cannot be made", "import", "Bad_Name", "--yes")
			importing.run("import", "copy", "--dry-run")
			equal(t, "the PVs after a dry run", len(s.PVs()), 1)
			importing.run("import", "copy", "--yes")

			equal(t, "the claim's phase", s.Claim("copy").Status.Phase, corev1.ClaimBound)
			copied := s.WaitVolume("copy")
			equal(t, "its node", copied.Node.Name, nodes[1].Name)
			equal(t, "its size", copied.PV.Spec.Capacity.Storage().String(), "64Mi")
			s.RunPod("copy", harness.Mount("copy"))
			equal(t, "the files", s.Exec("copy", fingerprint, "copy"), before)
			if ahead := number(s,
				s.Exec("copy", `echo $(($(wc -l </copy/first) - $(wc -l </copy/second)))`)); ahead != 0 && ahead != 1 {
				t.Errorf("the export is torn: one file is %d lines ahead of the other", ahead)
			}
			s.DeletePod("copy")
			s.DeleteClaim("copy")
			waitPVGone(s, copied.PV.Name)
			s.WaitNoTrace(copied.Node, harness.DefaultDisk, copied.PV.Name)
		})
	}
}

func TestARawBlockClaimIsPipedIntoANewOne(t *testing.T) {
	s := parallel(t)
	node := s.SharedNodes(1)[0]
	s.CreateClaim("raw", harness.Class(harness.SizedClass), harness.Size("32Mi"), harness.Block)
	s.RunPod("raw", harness.Device("raw"), harness.On(node))
	before := s.Exec("raw",
		`dd if=/dev/urandom of=/dev/raw bs=1M seek=9 count=3 conv=fsync 2>/dev/null; md5sum </dev/raw`)

	plugin, err := s.PluginPath()
	s.Must(err)
	said, err := s.Command(s.Ctx, "bash", "-o", "pipefail", "-c",
		`"$0" export raw -n "$1" | "$0" import copy -n "$1" --class "$2" --node "$3" --node-timeout 1m --yes`,
		plugin, s.Namespace, harness.SizedClass, node.Name).CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %s", err, said)
	}
	s.RunPod("copy", harness.Device("copy"))
	equal(t, "the device's content", s.Exec("copy", `md5sum </dev/copy`), before)
}

func TestAFailedImportOrExportLeavesNothing(t *testing.T) {
	s := parallel(t)
	node, class, dir := s.SharedNodes(1)[0], s.CreateClass(), t.TempDir()
	admin := asAdmin(t, s).with("--node", node.Name, "--class", class, "--yes")
	marker := s.Namespace + "-large"
	s.Must(errors.Join(os.WriteFile(dir+"/"+marker, make([]byte, 24<<20), 0o600),
		os.WriteFile(dir+"/small", nil, 0o600)))
	pack := func(args ...string) []byte {
		packed, err := exec.Command("tar", append([]string{"-cPf", "-", "-C", dir}, args...)...).Output()
		s.Must(err)
		return packed
	}
	onDisk := func(wanted bool) {
		s.Eventually(fmt.Sprint("the node's having a part of the import to be ", wanted), func() error {
			found := node.Run(`cd "$1/.localpath"; set +e; ls -d tmp/*/"$2" trash/*/"$2" 2>/dev/null; `+
				`grep -ls "\"$3\"" volumes/*; true`,
				harness.DefaultDisk, marker, s.Namespace)
			if wanted && !strings.Contains(found, marker) || !wanted && found != "" {
				return fmt.Errorf("it has %q", found)
			}
			return nil
		})
	}
	start := func(args ...string) (cmd *exec.Cmd, input io.WriteCloser, output io.Reader) {
		cmd, err := s.PluginCommand(s.Ctx, args...)
		s.Must(err)
		input, err = cmd.StdinPipe()
		s.Must(err)
		output, err = cmd.StdoutPipe()
		s.Must(errors.Join(err, cmd.Start()))
		return cmd, input, output
	}
	whole, badChecksum := pack(marker), pack("--gzip", marker)
	badChecksum[len(badChecksum)-6]++
	for reason, packed := range map[string][]byte{
		"truncated":          whole[:512+24<<20],
		"damaged":            badChecksum,
		"outside the volume": pack("--hard-dereference", "--transform=s,^small,../decoy,", marker, "small", marker),
	} {
		s.Must(os.WriteFile(dir+"/bad.tar", packed, 0o600))
		admin.refuses(reason, "import", "data", "-f", dir+"/bad.tar", "--size=1Gi")
		onDisk(false)
	}
	s.Must(os.WriteFile(dir+"/bomb.tar.zst", pack("--zstd", "small", marker), 0o600))
	admin.refuses("pass a larger --size", "import", "data", "-f", dir+"/bomb.tar.zst", "--size=8Mi")
	onDisk(false)
	for _, signal := range []os.Signal{os.Interrupt, os.Kill} {
		importing, input, _ := start(append([]string{"import", "data"}, admin.flags...)...)
		_, err := input.Write(whole[:len(whole)/2])
		s.Must(err)
		onDisk(true)
		s.Must(importing.Process.Signal(signal))
		equal(t, "an import that was cut off failed", importing.Wait() != nil, true)
		onDisk(false)
	}
	claims, err := s.Client.CoreV1().PersistentVolumeClaims(s.Namespace).List(s.Ctx, metav1.ListOptions{})
	s.Must(err)
	equal(t, "the claims and PVs", len(claims.Items)+len(s.PVs()), 0)

	s.Must(os.WriteFile(dir+"/whole.tar.zst", pack("--zstd", dir+"/"+marker), 0o600))
	admin.run("import", "data", "-f", dir+"/whole.tar.zst")
	imported := s.WaitVolume("data")
	equal(t, "the bytes under an absolute name",
		number(s, node.Run(`wc -c <"$1"`, imported.Path+dir+"/"+marker)), 24<<20)

	// A reader that is far behind when the node has sent everything still gets the end.
	slow, _, late := start("export", "data", "-n", s.Namespace)
	_, err = io.CopyN(io.Discard, late, 22<<20)
	s.Must(err)
	time.Sleep(12 * time.Second) // two of the client's pings, which a closed connection answers with a reset
	_, err = io.Copy(io.Discard, late)
	s.Must(errors.Join(err, slow.Wait()))

	// A volume cannot be deleted while an export holds it, so this shows that the node notices a lost connection.
	node.Run(`dd if=/dev/zero of="$1/more" bs=1M count=100`, imported.Path)
	exporting, _, output := start("export", "data", "-n", s.Namespace)
	_, err = io.CopyN(io.Discard, output, 1<<20)
	s.Must(errors.Join(err, exporting.Process.Kill()))
	_ = exporting.Wait() // it was killed
	s.DeleteClaim("data")
	s.WaitErased(imported)
}
