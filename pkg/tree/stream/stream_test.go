package stream

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
	"github.com/localpath-csi/localpath-csi/tests/treetest"
)

func TestANewStreamSendsOnlyTheBlocksThatDiffer(t *testing.T) {
	p := treetest.NewPair(t, treetest.OwnFilesystem(t, "ext4"))
	content := make([]byte, 8<<20)
	_, _ = rand.Read(content)
	testenv.Write(t, p.Source+"/f", string(content))
	for _, want := range []int64{8 << 20, mirror.BlockBytes} {
		var arrived atomic.Int64
		options := mirror.Options{Progress: func(bytes int64) { arrived.Add(bytes) }}
		near, far := net.Pipe()
		received := make(chan error, 1)
		go func() {
			defer far.Close()
			received <- Receive(t.Context(), far, p.To, options)
		}()
		sender := NewSender(p.From, near, mirror.Options{})
		treetest.MustPass(t, sender, mirror.Held)
		finished := sender.Finish(t.Context())
		sender.Close()
		testenv.Must(t, errors.Join(finished, <-received))
		if p.WantEqual(t); arrived.Load() != want {
			t.Errorf("%d bytes arrived, not %d", arrived.Load(), want)
		}
		testenv.Must(t, treetest.Overwrite(p.Source+"/f", []byte("changed"), 5<<20))
	}
}

// goneReceiver takes nothing more, and its reason is still on the way.
type goneReceiver struct{ net.Conn }

func (goneReceiver) Write([]byte) (int, error) { return 0, unix.EPIPE }

func TestTheReceiversReasonOutranksAFailedWrite(t *testing.T) {
	for name, use := range map[string]func(*remote) error{
		"data":       func(r *remote) error { return r.send(header{Op: opWrite}, "", make([]byte, 1<<20)) },
		"a question": (*remote).End,
	} {
		synctest.Test(t, func(t *testing.T) {
			near, far := net.Pipe()
			defer time.AfterFunc(time.Millisecond, func() { newWire(far).fail(errors.New("no more room")) }).Stop()
			sender := NewSender(tree.Place{}, goneReceiver{near}, mirror.Options{})
			defer sender.Close()
			if err := use(sender.to); err == nil || !strings.Contains(err.Error(), "no more room") {
				t.Errorf("%s gave %v", name, err)
			}
		})
	}
}

// replay is a sender that does not listen.
type replay struct{ io.Reader }

func (replay) Write(data []byte) (int, error) { return len(data), nil }
func (replay) Close() error                   { return nil }

func script(messages ...message) []byte {
	var buffer bytes.Buffer
	w := newWire(&buffer)
	_, _ = w.out.WriteString(greeting)
	for _, m := range append([]message{{header: header{Op: opBegin}}, {header: header{Op: opOpenDir}}}, messages...) {
		_ = w.write(m)
	}
	_ = errors.Join(w.write(message{header: header{Op: opEnd}}), w.write(message{header: header{Op: opFinish}}),
		w.out.Flush())
	return buffer.Bytes()
}

func say(o op, name string, data []byte) message { return message{header{Op: o}, name, data} }

func described(mode uint32, size int64, target string) []byte {
	return encodeAttrs(&mirror.Attrs{
		InodeFields: mirror.InodeFields{Mode: mode | 0o666, UID: 7, Size: size},
		Symlink:     target, Xattrs: []tree.Xattr{{Name: "trusted.a", Value: "b"}},
	})
}

var (
	aFile      = described(unix.S_IFREG, 4, "")
	linkToDir  = say(opSpecial, "out", described(unix.S_IFLNK, 0, "../decoy"))
	linkToFile = say(opSpecial, "out", described(unix.S_IFLNK, 0, "../decoy/secret"))
	evil       = say(opWrite, "", []byte("evil"))
	closed     = say(opClose, "", nil)

	harmless = [][]byte{
		script(linkToFile, say(opOpen, "out", aFile), evil, closed),
		script(linkToDir, say(opDown, "out", nil), say(opCloseDir, "", nil), say(opOpenDir, "", nil),
			say(opOpen, "secret", aFile), evil, closed),
		script(linkToFile, say(opLink, "again", []byte("out")), say(opOpen, "again", aFile), evil, closed,
			say(opList, "", nil), say(opPrune, "", nil)),
	}
	refused = [][]byte{
		script(say(opUp, "", nil)),
		script(say(opDown, "..", nil)),
		script(say(opOpen, "../decoy/secret", aFile), evil, closed),
		script(say(opLink, "in", []byte("../decoy/secret"))),
		script(linkToDir, say(opLink, "in", []byte("out/secret"))),
		script(say(opOpen, "f", aFile), say(opWrite, "", []byte("longer than it said"))),
		script(say(opOpen, "f", described(unix.S_IFREG, 2*mirror.ChunkBytes, "")),
			say(opWrite, "", make([]byte, mirror.ChunkBytes))),
		script(message{header: header{Op: opImage, Length: 4}}),
	}
)

// receiveHostile checks what must hold whatever a stream says.
func receiveHostile(t *testing.T, parent string, data []byte) error {
	const room, diskBlock = 256 << 10, 4096
	p := treetest.NewPair(t, parent)
	defer os.RemoveAll(p.Base) //nolint:errcheck // it only makes room
	decoy, descriptors := strings.Join(treetest.Inventory(t, p.Base+"/decoy"), ""), treetest.OpenDescriptors(t)
	var taken int64
	err := Receive(t.Context(), replay{bytes.NewReader(data)},
		p.To, mirror.Options{Reserve: func(bytes int64, _ bool) error {
			if taken += bytes; taken > room {
				return unix.ENOSPC
			}
			return nil
		}})
	var secret unix.Stat_t
	testenv.Must(t, errors.Join(unix.Stat(p.Base+"/decoy/secret", &secret),
		testenv.Holds(p.Base, "decoy", "destination", "source")))
	if secret.Nlink != 1 || strings.Join(treetest.Inventory(t, p.Base+"/decoy"), "") != decoy ||
		treetest.OpenDescriptors(t) > descriptors {
		t.Fatal("the stream reached the decoy, or left a descriptor open")
	}
	size, measureErr := tree.Measure(p.To.Dir, ".", func(int) error { return nil })
	if measureErr != nil || size.Bytes > room+diskBlock*size.Inodes {
		t.Fatalf("the destination holds %+v: %v", size, measureErr)
	}
	return err
}

func TestAHostileStreamStaysInsideItsPlaceAndItsRoom(t *testing.T) {
	parent := treetest.OwnFilesystem(t, "ext4")
	for _, data := range harmless {
		testenv.Must(t, receiveHostile(t, parent, data))
	}
	for i, data := range refused {
		if receiveHostile(t, parent, data) == nil {
			t.Errorf("stream %d was taken", i)
		}
	}
	for whole, end := harmless[0], 0; end < len(whole); end += 7 {
		if receiveHostile(t, parent, whole[:end]) == nil {
			t.Errorf("the first %d bytes of a stream were taken as all of it", end)
		}
	}
}

func TestAFileThatIsHeldOpenGivesNoRoomBack(t *testing.T) {
	var messages []message
	for file := range uint32(3) {
		messages = append(messages, message{
			header{Op: opOpen, File: file}, "f", described(unix.S_IFREG, mirror.ChunkBytes, ""),
		},
			message{
				header{Op: opWrite, File: file}, "", make([]byte, 200<<10),
			}, say(opList, "", nil), say(opPrune, "", nil))
	}
	if err := receiveHostile(t, treetest.OwnFilesystem(t, "ext4"), script(messages...)); !errors.Is(err, unix.ENOSPC) {
		t.Errorf("the error is %v", err)
	}
}

func FuzzReceive(f *testing.F) {
	testenv.NeedRoot(f)
	parent := testenv.TempDir(f)
	testenv.Must(f, unix.Mount("tmpfs", parent, "tmpfs", unix.MS_NODEV, "size=64m"))
	for _, data := range append(harmless, refused...) {
		if len(data) < 4096 {
			f.Add(data)
		}
	}
	f.Fuzz(func(t *testing.T, data []byte) { _ = receiveHostile(t, parent, data) })
}
