//go:build bench

package bench

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/localpath-csi/localpath-csi/tests/harness"
)

// crossing is an idle soft volume on one node, and another node to copy it to.
type crossing struct {
	*lab
	from, to *harness.Node
	source   harness.Volume
	files    string // where this machine has the source
}

func startCrossing(b *testing.B) crossing {
	l := startLab(b)
	c := crossing{lab: l, from: l.AddNode(harness.NodeConfig{}), to: l.AddNode(harness.NodeConfig{})}
	l.CreateClaim("source", harness.Size("4Gi"), harness.SelectedNode(c.from))
	c.source = l.WaitVolume("source")
	c.files = c.from.File(c.source.Path)
	return c
}

// clone times a claim from its creation to Bound.
func (c crossing) clone(name string) time.Duration {
	claims := c.Client.CoreV1().PersistentVolumeClaims(c.Namespace)
	open := func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
		options.FieldSelector = "metadata.name=" + name
		return claims.Watch(ctx, options)
	}
	return c.timeUntil(open, 1, bound, func() {
		c.CreateClaim(name, harness.Size("4Gi"), harness.CloneOf("source"), harness.SelectedNode(c.to))
	})
}

// The server listens only inside the lab's node, and ends with it. Its keys, accounts and programs are its own.
const startSSHD = `mkdir -p /srv/ssh /run/sshd; cd /srv/ssh
	for key in host user; do ssh-keygen -q -t ed25519 -N '' -f $key; done
	printf '%s\n' bench:x:0:0::/srv/ssh:/bin/sh sshd:x:65534:65534::/run/sshd:/bin/false >passwd
	unshare --mount --propagation private sh -ec 'mount --bind passwd /etc/passwd
		mount --bind "$0/usr/lib/openssh" /usr/lib/openssh
		exec "$0/usr/sbin/sshd" -f /dev/null -E /srv/ssh/log -h /srv/ssh/host -o "ListenAddress $1:2222" \
			-o PidFile=/srv/ssh/pid -o AuthorizedKeysFile=user.pub -o AuthenticationMethods=publickey' "$1" "$2"
	until [ -s pid ]; do sleep 0.1; if grep -q fatal log; then cat log; exit 1; fi; done`

const runRsync = `cd /srv; ssh="ssh -F /dev/null -p 2222 -i user -o UserKnownHostsFile=known -o BatchMode=yes $4"
	start=$(date +%s%N)
	rsync -aHAXS -e "$ssh" "$1/" "bench@$2:$3"
	sync --file-system /srv
	echo $(($(date +%s%N) - start))`

// rsync gives a function that times a synced copy of the source to a path on the other node.
func (c crossing) rsync() func(to, sshOptions string) time.Duration {
	node, err := c.Client.CoreV1().Nodes().Get(c.Ctx, c.to.Name, metav1.GetOptions{})
	c.Must(err)
	address := node.Status.Addresses[slices.IndexFunc(node.Status.Addresses, func(a corev1.NodeAddress) bool {
		return a.Type == corev1.NodeInternalIP
	})].Address
	cache, err := os.UserCacheDir()
	c.Must(err)
	c.to.Run(startSSHD, filepath.Join(cache, "localpath-csi/sshd"), address)
	c.from.Run(`cd /srv; umask 077; echo "$1" >user; echo "[$2]:2222 $3" >known`, c.to.Run("cat /srv/ssh/user"),
		address, c.to.Run("cat /srv/ssh/host.pub"))
	return func(to, sshOptions string) time.Duration {
		// The lab's nodes share one filesystem, so either can sync it.
		nanoseconds, err := strconv.ParseInt(c.from.Run(runRsync, c.source.Path, address, to, sshOptions), 10, 64)
		c.Must(err)
		return time.Duration(nanoseconds)
	}
}

// compareWithRsync also runs rsync with AES, which is faster than ssh's default cipher where the CPU has it.
func (c crossing) compareWithRsync(what string, keepCopies bool) {
	rsync := c.rsync()
	withRsync := func(sshOptions string) func() time.Duration {
		return func() time.Duration {
			to := "/srv/" + newName()
			warm(c.b, c.files)
			took := rsync(to, sshOptions)
			if !keepCopies {
				c.to.Run(`rm -r "$1"`, to)
			}
			return took
		}
	}
	took := takeTurns(c.b, copyRounds, func() time.Duration {
		name := newName()[:12]
		warm(c.b, c.files)
		took := c.clone(name)
		if !keepCopies {
			clone := c.WaitVolume(name)
			c.DeleteClaim(name)
			c.WaitErased(clone)
		}
		return took
	}, withRsync(""), withRsync("-c aes128-gcm@openssh.com"))
	reportFaster("Between nodes, "+what, took[0], "rsync", took[1], copySpeedUp)
	reportBeside("Between nodes, "+what, took[0], "rsync with AES", took[2])
}

func BenchmarkClusterTransferSmall(b *testing.B) {
	c := startCrossing(b)
	fillSmall(b, c.files)
	c.compareWithRsync(fmt.Sprintf("%d small files", smallFiles), true)
}

func BenchmarkClusterTransferLarge(b *testing.B) {
	c := startCrossing(b)
	fillLarge(b, c.files, int64(largeMiB)<<20)
	c.compareWithRsync(fmt.Sprintf("%d MiB in large files", largeMiB), false)
}

func BenchmarkClusterTransferMemory(b *testing.B) {
	c := startCrossing(b)
	fill(b, c.files, manyFiles)
	settle(b)
	b.Logf("the clone took %s", short(c.clone("clone")))
	const status = `cat "/proc/$(pgrep --oldest --exact localpath-csi)/status"`
	reportPeak(b, "sending", c.from.Run(status))
	reportPeak(b, "receiving", c.to.Run(status))
}
