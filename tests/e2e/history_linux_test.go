//go:build e2e

package e2e

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/harness"
)

func TestPostgresOnTwoClaimsIsBackedUpRevertedAndRestored(t *testing.T) {
	s := parallel(t)
	b, node := useBucket(t, s), s.SharedNodes(1)[0]
	class := s.CreateClass(harness.Parameters(map[string]string{"backup": "1m", "snapshot": "@daily"}))
	s.CreateClaim("data", harness.Class(class), harness.Size("256Mi"))
	s.CreateClaim("log", harness.Class(harness.SizedClass), harness.Size("320Mi"),
		harness.Annotated("backup", "@weekly"), harness.Annotated("snapshot", "0 3 * * *"))
	s.RunStatefulPod("db", s.PostgresOn("data"), harness.LogOn("log"), harness.On(node))
	db := s.WaitPostgres("db-0")
	db.Rest = 20 * time.Millisecond
	started := db.Query("select pg_postmaster_start_time()")
	commits := db.StartCommitting()

	beforeSnapshot := commits.WaitMore(100)
	pair := points(s, "snapshot", "log")
	afterSnapshot := commits.Acknowledged()
	if len(pair) != 2 || !pair[0].Time.Equal(pair[1].Time) {
		t.Fatalf("the snapshot is of %+v, want both claims at one instant", pair)
	}
	s.Eventually("a scheduled backup", func() error {
		last, err := node.DriverMetric("localpath_backup_last_success_timestamp_seconds", `claim="log"`,
			`claim_namespace="`+s.Namespace+`"`)
		if err == nil && last == 0 {
			return errors.New("there is none")
		}
		return err
	})
	beforeBackup := commits.WaitMore(50)
	manual := points(s, "backup", "data")
	afterBackup := commits.Acknowledged()
	commits.WaitMore(50)
	all := db.Check(commits.Stop())
	equal(t, "the start of the server", db.Query("select pg_postmaster_start_time()"), started)
	contains(t, "the volumes", localpath(s, "volumes"), "BACKUP")

	goBack := func(from, to int64, args ...string) {
		t.Helper()
		localpath(s, append(args, "--yes")...)
		if rows := s.WaitPostgres("db-0").Check(from); rows > to+1 { // one commit may have been under way
			t.Fatalf("after %v there are %d rows, want %d to %d", args, rows, from, to)
		}
	}
	goBack(beforeSnapshot, afterSnapshot, "revert", "log", pair[0].ShortID())
	goBack(all, all, "revert", "data", "--undo")
	goBack(beforeBackup, afterBackup, "restore", "data", "--at", manual[0].ShortID())
	s.WaitEvent("log", volume.EventReverted, "--undo")

	kubectl(s, "--namespace", s.Namespace, "annotate", "pvc", "--all", "--overwrite", "localpath.csi/backup=never")
	contains(t, "verify", localpath(s, "verify"), "are whole")
	b.restic("data", "check", "--read-data", "--retry-lock=2m")
}

func TestBackupsFollowAMoveAndFillNewClaims(t *testing.T) {
	s := parallel(t)
	b, nodes := useBucket(t, s), s.SharedNodes(2)
	s.CreateClaim("raw", harness.Block, harness.Size("16Mi"))
	s.CreateClaim("files", harness.Annotated("backup", "@yearly"))
	s.RunPod("writer", harness.Device("raw"), harness.Mount("files"), harness.On(nodes[0]))
	s.Exec("writer", `dd if=/dev/urandom of=/files/random bs=1M count=4 conv=fsync
		dd if=/files/random of=/dev/raw bs=1M seek=3 conv=fsync`)
	const sums = "cat /dev/raw /files/random | sha256sum"
	want := s.Exec("writer", sums)
	equal(t, "the claims of the pod's backup", len(points(s, "backup", "raw")), 2)
	s.DeletePod("writer")

	localpath(s, "move", "files", "--to", nodes[1].Name, "--yes")
	if again := points(s, "backup", "files"); again[0].Added > 64<<10 {
		t.Fatalf("after a move the backup has added %d bytes", again[0].Added)
	}
	contains(t, "what restic lists", b.restic("files", "ls", "latest"), "/data/random")

	s.DeleteClaim("raw")
	s.DeleteClaim("files")
	localpath(s, "restore", "raw", "--node", nodes[0].Name, "--yes")
	s.CreateClaim("files", harness.Annotated("restore", "latest"))
	s.RunPod("reader", harness.Device("raw"), harness.Mount("files"))
	equal(t, "the content", s.Exec("reader", sums), want)
	s.WaitEvent("files", volume.EventRestored)
}

func TestANewClusterGetsItsClaimsBackByName(t *testing.T) {
	s := alone(t)
	b, node := useBucket(t, s), s.SharedNodes(1)[0]
	s.Cleanup(func() { b.applySecret(nil) })
	localpath(s, "backups") // builds the plugin before the provisioner's back-off starts to grow
	b.backUpElsewhere("data", "precious")
	b.backUpElsewhere("large", strings.Repeat("x", 3<<20))
	class := harness.Class(s.CreateClass(harness.Parameters(map[string]string{"backup": "@daily"})))

	kubectl(s, "--namespace", harness.DriverNamespace, "delete", "secret", "localpath-backup")
	s.CreateClaim("data", class)
	s.CreatePod("data", harness.Mount("data"), harness.On(node))
	s.WaitEvent("data", "ProvisioningFailed", "localpath-backup does not exist")
	b.applySecret(map[string]string{"RESTIC_PASSWORD": "wrong"})
	s.WaitEvent("data", "ProvisioningFailed", "the password is wrong")
	explained, _, _ := s.PluginStreams("explain", "data", "--namespace", s.Namespace, "--node-timeout=30s")
	contains(t, "explain", explained, "the password is wrong")
	b.applySecret(map[string]string{"RESTIC_REPOSITORY": strings.Replace(b.secret["RESTIC_REPOSITORY"],
		"/backups/", "/misspelled/", 1)})
	s.WaitEvent("data", "ProvisioningFailed", "misspelled")
	equal(t, "the PVs", len(s.PVs()), 0)

	b.applySecret(nil)
	s.CreateClaim("fresh", class, harness.SelectedNode(node), harness.Annotated("snapshot", "hourly"))
	s.CreateClaim("large", class, harness.SelectedNode(node), harness.Size("2Mi"))
	s.WaitRunning("data")
	equal(t, "the file", s.Exec("data", "cat /data/file"), "precious")
	s.WaitEvent("fresh", volume.EventNoBackup)
	s.WaitEvent("large", "ProvisioningFailed", "holds 3Mi", "a request of 1Gi")

	// The other cluster may still be running, so this one is a rehearsal until it is told otherwise.
	_, err := tryLocalpath(s, "backup", "data")
	contains(t, "a backup", fmt.Sprint(err), "--take-over")
	s.WaitEvent("data", volume.EventNotBackedUp)
	equal(t, "the backups", len(points(s, "backups", "data")), 1)
	localpath(s, "backup", "data", "--take-over")
	if all := points(s, "backups", "data"); len(all) != 2 ||
		!slices.ContainsFunc(all, func(p volume.Point) bool { return p.Cluster == "another" }) {
		t.Fatalf("after the take-over the backups are %+v", all)
	}
	s.WaitEvent("fresh", volume.EventInvalidSchedule, "@hourly")
}

func TestAFolderGetsBackupsOnlyWhileItIsMounted(t *testing.T) {
	s := alone(t)
	b, node := useBucket(t, s), s.SharedNodes(1)[0]
	s.Cleanup(func() { b.applySecret(nil) })
	folder := "/srv/" + s.Namespace
	node.Run(`mkdir "$1"`, folder)
	b.applySecret(map[string]string{"RESTIC_REPOSITORY": folder})
	s.CreateClaim("data", harness.SelectedNode(node))
	s.WaitBound("data")
	_, err := tryLocalpath(s, "backup", "data")
	contains(t, "a backup", fmt.Sprint(err), "mount")
	equal(t, "what lies under the mount point", node.Run(`ls -A "$1"`, folder), "")

	node.Run(`mount -t tmpfs backups "$1"`, folder)
	s.Cleanup(func() { node.Run(`umount "$1"; rmdir "$1"`, folder) })
	localpath(s, "backup", "data")
	contains(t, "the repository", node.Run(`ls "$1/$2/data"`, folder, s.Namespace), "config")
}

func TestBackupsGoOnAfterANodeDiesInTheMiddleOfOne(t *testing.T) {
	s := parallel(t)
	b, node := useBucket(t, s), s.AddNode(harness.NodeConfig{})
	fill(s, "data", node, harness.Size("1Gi"))
	localpath(s, "backup", "data")
	s.Exec("data", "dd if=/dev/urandom of=/data/random bs=1M count=96 conv=fsync")

	cut, err := s.PluginCommand(t.Context(), "backup", "data", "--namespace", s.Namespace, "--node-timeout=30s")
	s.Must(err)
	s.Must(cut.Start())
	// Stopping the worker at its first pack makes the instant of the crash certain.
	node.Run(`until worker=$(pgrep --full '^localpath-csi-backup$') &&
			[ "$(awk '$1 == "wchar:" {print $2}' "/proc/$worker/io")" -gt 4000000 ]; do sleep 0.01; done
		kill -STOP "$worker"`)
	node.Kill()
	_, _ = cut.Process.Kill(), cut.Wait()
	equal(t, "the locks that the node has left", len(strings.Fields(b.restic("data", "list", "locks", "--no-lock"))), 1)

	node.Boot()
	node.WaitDriver()
	waitFilled(t, s, "data")
	s.Eventually("a backup", func() error { // the pod's status may be stale
		_, err := tryLocalpath(s, "backup", "data")
		return err
	})
	equal(t, "the backups", len(points(s, "backups", "data")), 2)
	equal(t, "the locks", b.restic("data", "list", "locks", "--no-lock"), "")
	b.restic("data", "check", "--read-data")
}
