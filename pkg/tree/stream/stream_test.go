package stream

import (
	"bytes"
	"crypto/rand"
	"errors"
	"io"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestANewStreamSendsOnlyTheBlocksThatDiffer(t *testing.T) {
	p := newPair(t, ownFilesystem(t, "ext4"))
	content := make([]byte, 8<<20)
	_, _ = rand.Read(content)
	testenv.Write(t, p.source+"/f", string(content))
	for _, want := range []int64{8 << 20, block} {
		var arrived atomic.Int64
		send, stop := stream(p, Options{Progress: func(bytes int64) { arrived.Add(bytes) }})
		mustPass(t, send, Held)
		testenv.Must(t, stop())
		if p.wantEqual(t); arrived.Load() != want {
			t.Errorf("%d bytes arrived, not %d", arrived.Load(), want)
		}
		testenv.Must(t, overwrite(p.source+"/f", []byte("changed"), 5<<20))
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
	for _, m := range append([]message{{header: header{Op: opBegin}}, {header: header{Op: opHold}}}, messages...) {
		_ = w.write(m)
	}
	_ = errors.Join(w.write(message{header: header{Op: opEnd}}), w.write(message{header: header{Op: opFinish}}),
		w.out.Flush())
	return buffer.Bytes()
}

func say(o op, name string, data []byte) message { return message{header{Op: o}, name, data} }

func described(mode uint32, size int64, target string) []byte {
	return (&attrs{
		inodeFields: inodeFields{
			Mode: mode | 0o666, UID: 7, Size: size,
		}, target: target, xattrs: []xattr{{"trusted.a", "b"}},
	}).encode()
}

var (
	aFile      = described(unix.S_IFREG, 4, "")
	linkToDir  = say(opSpecial, "out", described(unix.S_IFLNK, 0, "../decoy"))
	linkToFile = say(opSpecial, "out", described(unix.S_IFLNK, 0, "../decoy/secret"))
	evil       = say(opWrite, "", []byte("evil"))
	closed     = say(opClose, "", nil)

	harmless = [][]byte{
		script(linkToFile, say(opOpen, "out", aFile), evil, closed),
		script(linkToDir, say(opDown, "out", nil), say(opRelease, "", nil), say(opHold, "", nil),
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
		script(say(opOpen, "f", described(unix.S_IFREG, 2*window, "")), say(opWrite, "", make([]byte, window))),
		script(message{header: header{Op: opImage, Length: 4}}),
	}
)

// receiveHostile checks what must hold whatever a stream says.
func receiveHostile(t *testing.T, parent string, data []byte) error {
	const room = 256 << 10
	p := newPair(t, parent)
	defer os.RemoveAll(p.base) //nolint:errcheck // it only makes room
	decoy, descriptors := strings.Join(inventory(t, p.base+"/decoy"), ""), openDescriptors(t)
	var taken int64
	err := Receive(t.Context(), replay{bytes.NewReader(data)}, p.to, Options{Reserve: func(bytes int64, _ bool) error {
		if taken += bytes; taken > room {
			return unix.ENOSPC
		}
		return nil
	}})
	var secret unix.Stat_t
	testenv.Must(t, errors.Join(unix.Stat(p.base+"/decoy/secret", &secret),
		testenv.Holds(p.base, "decoy", "destination", "source")))
	if secret.Nlink != 1 || strings.Join(inventory(t, p.base+"/decoy"), "") != decoy ||
		openDescriptors(t) > descriptors {
		t.Fatal("the stream reached the decoy, or left a descriptor open")
	}
	if size, err := Measure(p.to.Dir, ".", unpaced); err != nil || size.Bytes > room+diskBlock*size.Inodes {
		t.Fatalf("the destination holds %+v: %v", size, err)
	}
	return err
}

func TestAHostileStreamStaysInsideItsPlaceAndItsRoom(t *testing.T) {
	parent := ownFilesystem(t, "ext4")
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
		messages = append(messages, message{header{Op: opOpen, File: file}, "f", described(unix.S_IFREG, window, "")},
			message{
				header{Op: opWrite, File: file}, "", make([]byte, 200<<10),
			}, say(opList, "", nil), say(opPrune, "", nil))
	}
	if err := receiveHostile(t, ownFilesystem(t, "ext4"), script(messages...)); !errors.Is(err, unix.ENOSPC) {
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
