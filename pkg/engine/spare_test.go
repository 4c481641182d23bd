package engine

import (
	"bufio"
	"errors"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// The script stands for a container that has outlived its pod: it holds $1, and writes once more when it is told to.
func TestTheLastPassWaitsForWritersThatTheDriverDidNotMount(t *testing.T) {
	const bind = `mount --bind "$1" "$2"; echo held; read -r _; printf late >"$2/data"`
	for name, c := range map[string]struct{ sizeLimit, inside, script string }{
		"directory": {"soft", "", bind},
		"host":      {"soft", "", `exec 3>"$3/data"; umount "$1"; echo held; read -r _; printf late >&3`},
		"subPath":   {"soft", "/sub", bind},
		"image":     {"hard", "", `mount --bind "$1" "$2"; umount "$1"; echo held; read -r _; printf late >"$2/data"`},
		"device": {
			"", "", `mknod "$2/dev" b $(stat -c '0x%t 0x%T' "$1"); exec 3>"$2/dev"; echo held; read -r _; ` +
				`printf late >&3`,
		},
	} {
		t.Run(name, func(t *testing.T) {
			from, to := startApart(t), startApart(t)
			v, err := from.tryBlock("raw", 16*mebibyte)
			if c.sizeLimit != "" {
				v, err = from.tryCreate("v", 16*mebibyte, "sizeLimit", c.sizeLimit)
			}
			testenv.Must(t, err)
			pod := PublishRequest{ID: v.ID, Target: from.target("pod"), Block: v.Block}
			testenv.Must(t, from.Publish(pod))
			if c.inside != "" {
				testenv.Must(t, os.Mkdir(pod.Target+c.inside, 0o755))
			}
			container := exec.CommandContext(t.Context(), "unshare", "--mount", "sh", "-ec",
				`mount -t tmpfs none "$2"; `+c.script, "sh", pod.Target+c.inside, t.TempDir(), v.HostPath())
			container.Stderr = t.Output()
			goOn, err := container.StdinPipe()
			testenv.Must(t, err)
			said, err := container.StdoutPipe()
			testenv.Must(t, errors.Join(err, container.Start()))
			_, err = bufio.NewReader(said).ReadString('\n')
			testenv.Must(t, errors.Join(err, from.Fence(v.ID), from.Unpublish(v.ID, pod.Target)))

			held, arrived := make(chan struct{}, 1), make(chan error, 1)
			arriving, err := to.expect(v)
			testenv.Must(t, err)
			go func() {
				arrived <- watchedTransfer(t.Context(), from, to, v, arriving, MoveWatcher{Holder: func(holder string) {
					if holder != "" && len(held) == 0 {
						held <- struct{}{}
					}
				}})
			}()
			select {
			case <-held:
			case err := <-arrived:
				t.Fatalf("the transfer ended beside a writer: %v", err)
			}
			_, err = goOn.Write([]byte("\n"))
			testenv.Must(t, errors.Join(err, container.Wait(), <-arrived, to.Activate(arriving.ID)))
			if c.inside == "" {
				to.wantContent(arriving, "late")
			} else {
				testenv.WantFile(t, arriving.HostPath()+c.inside+"/data", "late")
			}
		})
	}
}

func TestTheLastPassOfAnAdoptedVolumeWaitsForItsPods(t *testing.T) {
	from, to := startApart(t), startApart(t)
	testenv.Must(t, os.Mkdir(from.disk+"/theirs", 0o755))
	v, err := from.Adopt(AdoptRequest{Name: "v", Path: from.disk + "/theirs"})
	testenv.Must(t, errors.Join(err, from.Fence(v.ID)))
	arriving, err := to.expect(v)
	testenv.Must(t, err)
	var stopped atomic.Bool
	watcher := MoveWatcher{PodsStopped: stopped.Load, Stage: func(stage MoveStage) {
		if stage == MoveCaughtUp {
			stopped.Store(os.WriteFile(v.HostPath()+"/data", []byte("late"), 0o644) == nil)
		}
	}}
	testenv.Must(t, errors.Join(watchedTransfer(t.Context(), from, to, v, arriving, watcher), to.Activate(arriving.ID)))
	to.wantContent(arriving, "late")
}

func TestCopiesThatAreGivenUpCanBeRestored(t *testing.T) {
	from, to := startApart(t), startApart(t)
	v := from.create("v")
	wantError(t, from.TrashAsSpare(v.ID), volume.ErrRefused, "kept")
	wantError(t, from.TrashReverted(v.ID), volume.ErrRefused, "kept")
	arriving, err := to.expect(v)
	testenv.Must(t, errors.Join(err, from.Fence(v.ID), transfer(t.Context(), from, to, v, arriving, nil)))
	testenv.Must(t, errors.Join(to.Activate(arriving.ID), from.TrashAsSpare(v.ID), from.TrashAsSpare(v.ID),
		to.TrashReverted(arriving.ID)))
	for n, spare := range map[*node]bool{from: true, to: false} {
		n.restart()
		kept := n.Trash()
		if len(kept) != 1 || kept[0].Spare != spare || time.Until(kept[0].Expires()) > 23*time.Hour != spare {
			t.Fatalf("the trash holds %+v", kept)
		}
		restored, err := n.Restore(t.Context(), kept[0].ID)
		if testenv.Must(t, err); restored.Spare || spare && restored.KeepSeconds != 0 || len(n.MovedIn()) > 0 {
			t.Errorf("it is restored as %+v", restored.Volume)
		}
		n.wantIntact(restored)
	}
}

func TestASpareCopyGivesWayOnAFullDisk(t *testing.T) {
	n := startApart(t)
	v, filler := n.create("v"), n.create("filler")
	testenv.Must(t, errors.Join(n.Fence(v.ID), n.TrashAsSpare(v.ID)))
	if n.trimSpares(); len(n.Trash()) != 1 {
		t.Fatal("it was erased from a disk with room")
	}
	out, _ := exec.Command("dd", "if=/dev/zero", "bs=1M", "count=300", "of="+filler.HostPath()+"/all").CombinedOutput()
	if !strings.Contains(string(out), "No space") {
		t.Fatalf("dd said: %s", out)
	}
	if n.trimSpares(); len(n.Trash()) != 0 {
		t.Fatal("it is kept on a full disk")
	}
}

func TestASpareCopyGivesWayToAHardVolumeThatFitsWithoutIt(t *testing.T) {
	for name, take := range map[string]func(n *node, small Volume, size int64) error{
		"a new volume": func(n *node, _ Volume, size int64) error {
			_, err := n.tryCreate("new", size, hard...)
			return err
		},
		"a growth": func(n *node, small Volume, size int64) error {
			if err := n.CheckGrowth(small.ID, size); err != nil {
				return err
			}
			return n.ReserveGrowth(small.ID, size)
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := startNode(t, testenv.NewFilesystem(t, "ext4", 256*mebibyte).Path+"/disk")
			small, err := n.tryBlock("small", mebibyte)
			testenv.Must(t, err)
			moved, err := n.tryBlock("moved", 140*mebibyte)
			testenv.Must(t, err)
			testenv.Must(t, errors.Join(n.Fence(moved.ID), n.TrashAsSpare(moved.ID)))
			if room := n.Capacity(volume.Class{Hard: true}).Largest; room < 140*mebibyte {
				t.Errorf("the node offers %d bytes", room)
			}
			wantError(t, take(n, small, 1<<30), volume.ErrNoSpace)
			if len(n.Trash()) != 1 {
				t.Fatal("it was erased for a volume that fits nowhere")
			}
			testenv.Must(t, take(n, small, 140*mebibyte))
		})
	}
}
