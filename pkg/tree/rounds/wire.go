// Package rounds keeps the standbys of a group of volumes at one recent instant, over one connection.
//
// A round is some recorded passes for each member, and a commit that names the generation which they make. A Sender
// knows what each standby holds, as mirror.Contents, and so sends only changes. It asks for a survey where it does not.
//
// A standby that has no generation yet takes passes as they come. Any other keeps them in its journal, and a round
// changes its record thus:
//
//	Whole -> Whole, Next -> Whole, Next, Applying -> Next becomes Whole
//
// No member applies before all have their Next, so after a crash Settle brings them all to the same generation.
package rounds

import (
	"bufio"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/klauspost/compress/s2"
)

const (
	maxFrameBytes   = 1 << 20
	compressedBlock = 256 << 10
	// A standby whose disk hangs must not keep its primary from being deleted for ever.
	maxStall = 10 * time.Minute
)

// Releases must understand each other's frames, so a change of the format needs new kinds.
type kind uint8

const (
	kindHave   kind = iota + 1 // from the standby, first: the JSON of a generation for each member
	kindSurvey                 // the JSON of a mirror.Recipe; answered with data
	kindPass                   // followed by data: a stream.Recording in the format S2, as a journal has it too
	kindData
	kindEnd    // of data; also the answer to kindReady and kindCommit
	kindCommit // the JSON of a generation
	kindAbort
	kindFail  // from the standby, last: the reason
	kindReady // before a commit, whose age counts from the answer
)

type header struct {
	Kind   kind
	Member uint8
	Length uint32
	Sum    uint32 // of all frames so far, since a pass that is found garbled only when it is applied tears the copy
}

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func (h header) sumAfter(before uint32, data []byte) uint32 {
	return crc32.Update(crc32.Update(before, castagnoli, []byte{byte(h.Kind), h.Member}), castagnoli, data)
}

// generation has no ID for a member that has none.
type generation struct {
	ID    string        `json:"id"`
	Age   time.Duration `json:"age"` // so that the nodes' clocks need not agree
	Final string        `json:"final,omitempty"`
	// Bytes is for each member the size of the round's passes, before they were compressed.
	Bytes []int64 `json:"bytes,omitempty"`
}

var errGarbled = errors.New("the stream of rounds is garbled: run the same release of the driver on both nodes")

type wire struct {
	conn   io.ReadWriteCloser
	in     *bufio.Reader
	buffer []byte
	sent   int64

	sumIn, sumOut uint32
}

func newWire(conn io.ReadWriteCloser) *wire { return &wire{conn: conn, in: bufio.NewReader(conn)} }

func (w *wire) write(k kind, member int, data []byte) error {
	defer time.AfterFunc(maxStall, func() { _ = w.conn.Close() }).Stop()
	h := header{Kind: k, Member: uint8(member), Length: uint32(len(data))}
	h.Sum = h.sumAfter(w.sumOut, data)
	w.sumOut = h.Sum
	head, _ := binary.Append(nil, binary.LittleEndian, h)
	w.sent += int64(len(head) + len(data))
	_, err := w.conn.Write(head)
	if err == nil && len(data) > 0 {
		_, err = w.conn.Write(data)
	}
	return err
}

func (w *wire) writeJSON(k kind, member int, value any) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return w.write(k, member, text)
}

// standbyError is the reason that the other side has given.
type standbyError string

func (e standbyError) Error() string { return string(e) }

// read gives data that is valid until the next call.
func (w *wire) read() (h header, data []byte, _ error) {
	err := binary.Read(w.in, binary.LittleEndian, &h)
	if err == nil && h.Length > maxFrameBytes {
		return h, nil, errGarbled
	}
	if err == nil {
		w.buffer = slices.Grow(w.buffer[:0], int(h.Length))[:h.Length]
		_, err = io.ReadFull(w.in, w.buffer)
	}
	if err != nil { // not wrapped, since an EOF here is no end of the data
		return h, nil, fmt.Errorf("the stream broke off: %s", err.Error())
	}
	if w.sumIn = h.sumAfter(w.sumIn, w.buffer); w.sumIn != h.Sum {
		return h, nil, errGarbled
	}
	if h.Kind == kindFail {
		words := strings.FieldsFunc(string(w.buffer), func(r rune) bool { return !unicode.IsPrint(r) })
		return h, nil, standbyError(fmt.Sprintf("its standby says: %.1000s", strings.Join(words, " ")))
	}
	return h, w.buffer, nil
}

func (w *wire) expect(k kind) ([]byte, error) {
	h, data, err := w.read()
	if err == nil && h.Kind != k {
		err = errGarbled
	}
	return data, err
}

// dataWriter makes frames of kindData.
type dataWriter struct{ wire *wire }

func (d dataWriter) Write(p []byte) (int, error) {
	for data := range slices.Chunk(p, maxFrameBytes) {
		if err := d.wire.write(kindData, 0, data); err != nil {
			return 0, err
		}
	}
	return len(p), nil
}

// dataReader reads frames of kindData up to a kindEnd.
type dataReader struct {
	wire   *wire
	unread []byte
	err    error
}

func (d *dataReader) Read(p []byte) (int, error) {
	for len(d.unread) == 0 && d.err == nil {
		switch h, data, err := d.wire.read(); {
		case err != nil:
			d.err = err
		case h.Kind == kindEnd:
			d.err = io.EOF
		case h.Kind != kindData:
			d.err = errGarbled
		default:
			d.unread = data
		}
	}
	if len(d.unread) == 0 {
		return 0, d.err
	}
	n := copy(p, d.unread)
	d.unread = d.unread[n:]
	return n, nil
}

func decompress(pass io.Reader) io.Reader {
	return s2.NewReader(pass, s2.ReaderMaxBlockSize(compressedBlock))
}

// reserving asks for room before each write.
type reserving struct {
	to      io.Writer
	reserve func(bytes int64, shared bool) error
}

func (r reserving) Write(p []byte) (int, error) {
	if err := r.reserve(int64(len(p)), false); err != nil {
		return 0, err
	}
	return r.to.Write(p)
}
