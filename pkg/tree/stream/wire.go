// Package stream mirrors a tree, or one file, to another node over a connection: a Sender at one end, and Receive at
// the other. Releases must understand each other's streams, so a change of the format needs a new greeting.
//
// After the greeting, each call of a mirror.Sink is a message: a header, a name and data. The receiver answers only
// opAsk…, opEnd and opFinish. One or more passes, each from opBegin to opEnd, are followed by one opFinish.
package stream

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"unicode"

	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/tree/mirror"
)

const greeting = "localpath tree stream 1\n"

// maxFieldBytes bounds a message's name and its data, which may be a hard link's whole path or a file's xattrs.
const maxFieldBytes = 16 << 20

type op uint8

const (
	opBegin op = iota + 1 // Length is the Mode
	opDown                // name
	opUp
	opList
	opKeep    // name
	opKeepDir // name
	opPrune
	opOpenDir    // Dir is its new handle
	opCloseDir   // Dir, attributes or none
	opSpecial    // Dir, name, attributes
	opLink       // Dir, name, the path as data
	opOpen       // Dir, name, attributes; File is its new handle
	opImage      // Length; File is its new handle
	opAskOldSize // File; answered with Length, past which it holds nothing
	opAskSums    // File, Offset, Length; answered with the SHA-256 of each block
	opWrite      // File, Offset, data
	opZero       // File, Offset, Length
	opClose      // File
	opEnd
	opFinish
	opAnswer // File is that of the question
	opFail   // the reason as data, from either side
	opPatch  // as opOpen, for a file that must exist; only in a recording
)

type header struct {
	Op                   op
	Dir, File            uint32
	Offset, Length       int64
	NameBytes, DataBytes uint32
}

type message struct {
	header
	name string
	data []byte // of a message that was read, valid until the next
}

// A header is its fields in order, little-endian. They are coded by hand, since a small file takes four messages.
const headerBytes = 33

func (h *header) appendTo(data []byte) []byte {
	order := binary.LittleEndian
	data = order.AppendUint32(order.AppendUint32(append(data, byte(h.Op)), h.Dir), h.File)
	data = order.AppendUint64(order.AppendUint64(data, uint64(h.Offset)), uint64(h.Length))
	return order.AppendUint32(order.AppendUint32(data, h.NameBytes), h.DataBytes)
}

func decodeHeader(data []byte) header {
	order := binary.LittleEndian
	return header{
		Op: op(data[0]), Dir: order.Uint32(data[1:]), File: order.Uint32(data[5:]),
		Offset: int64(order.Uint64(data[9:])), Length: int64(order.Uint64(data[17:])),
		NameBytes: order.Uint32(data[25:]), DataBytes: order.Uint32(data[29:]),
	}
}

var errGarbled = errors.New("the stream is garbled")

type wire struct {
	in     *bufio.Reader
	out    *bufio.Writer
	buffer []byte
}

func newWire(conn io.ReadWriter) *wire {
	return &wire{in: bufio.NewReaderSize(conn, 128<<10), out: bufio.NewWriterSize(conn, 128<<10)}
}

func (w *wire) write(m message) error {
	if max(len(m.name), len(m.data)) > maxFieldBytes {
		return fmt.Errorf("a stream takes no more than %d MiB of one file's attributes, or of a hard link's path",
			maxFieldBytes>>20)
	}
	m.NameBytes, m.DataBytes = uint32(len(m.name)), uint32(len(m.data))
	_, _ = w.out.Write(m.appendTo(w.out.AvailableBuffer())) // a bufio.Writer keeps its error
	_, _ = w.out.WriteString(m.name)
	_, err := w.out.Write(m.data)
	return err
}

func (w *wire) read() (m message, err error) {
	if err := w.fill(headerBytes); err != nil {
		return m, err
	}
	if m.header = decodeHeader(w.buffer); max(m.NameBytes, m.DataBytes) > maxFieldBytes {
		return m, errGarbled
	}
	if err := w.fill(int(m.NameBytes + m.DataBytes)); err != nil {
		return m, err
	}
	m.name, m.data = string(w.buffer[:m.NameBytes]), w.buffer[m.NameBytes:]
	if m.Op == opFail {
		unprintable := func(r rune) bool { return !unicode.IsPrint(r) }
		reason := strings.FieldsFunc(string(m.data[:min(len(m.data), 1000)]), unprintable)
		return m, fmt.Errorf("the other node says: %s", strings.Join(reason, " "))
	}
	return m, nil
}

func (w *wire) fill(n int) error {
	w.buffer = slices.Grow(w.buffer[:0], n)[:n]
	if _, err := io.ReadFull(w.in, w.buffer); err != nil {
		return fmt.Errorf("the stream broke off: %w", err)
	}
	return nil
}

// fail tells the other side why the stream ends, if it still listens.
func (w *wire) fail(cause error) {
	_ = w.write(message{header: header{Op: opFail}, data: []byte(cause.Error())})
	_ = w.out.Flush()
}

func encodeAttrs(a *mirror.Attrs) []byte {
	if a == nil {
		return nil
	}
	data, _ := binary.Append(nil, binary.LittleEndian, &a.InodeFields)
	add := func(text string) { data = append(binary.AppendUvarint(data, uint64(len(text))), text...) }
	add(a.Symlink)
	for _, x := range a.Xattrs {
		add(x.Name)
		add(x.Value)
	}
	return data
}

func decodeAttrs(data []byte) (*mirror.Attrs, error) {
	a := &mirror.Attrs{}
	n, err := binary.Decode(data, binary.LittleEndian, &a.InodeFields)
	if err != nil || a.Size < 0 {
		return nil, errGarbled
	}
	data = data[n:]
	next := func() string {
		length, n := binary.Uvarint(data)
		if n <= 0 || length > uint64(len(data)-n) {
			data, err = nil, errGarbled
			return ""
		}
		text := string(data[n:][:length])
		data = data[n:][length:]
		return text
	}
	a.Symlink = next()
	for len(data) > 0 && err == nil {
		x := tree.Xattr{Name: next(), Value: next()}
		if x.Name == "" || !tree.IsPortable(x.Name) {
			return nil, errGarbled
		}
		a.Xattrs = append(a.Xattrs, x)
	}
	return a, err
}
