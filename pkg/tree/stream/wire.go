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
)

// A stream is the calls of a sink, one message each, after a greeting. Only opAsk…, opEnd and opFinish are answered.
const greeting = "localpath tree stream 1\n"

// maxPart bounds a message's name, which may be a hard link's whole path, and its data, which may be a file's xattrs.
const maxPart = 16 << 20

type op uint8

const (
	opBegin op = iota + 1 // Length is the Mode
	opDown                // name
	opUp
	opList
	opKeep    // name
	opKeepDir // name
	opPrune
	opHold    // Dir is the handle to be
	opRelease // Dir, attributes or none
	opSpecial // Dir, name, attributes
	opLink    // Dir, name, the path as data
	opOpen    // Dir, name, attributes; File is the handle to be
	opImage   // Length; File is the handle to be
	opAskOld  // File; answered with Length, past which it holds nothing
	opAskSums // File, Offset, Length; answered with the SHA-256 of each block
	opWrite   // File, Offset, data
	opZero    // File, Offset, Length
	opClose   // File
	opEnd
	opFinish
	opAnswer // File is that of the question
	opFail   // the reason as data, from either side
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

var headerBytes = binary.Size(header{})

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
	if max(len(m.name), len(m.data)) > maxPart {
		return fmt.Errorf("a stream takes no more than %d MiB of one file's attributes, or of a hard link's path",
			maxPart>>20)
	}
	m.NameBytes, m.DataBytes = uint32(len(m.name)), uint32(len(m.data))
	_ = binary.Write(w.out, binary.LittleEndian, &m.header) // a bufio.Writer keeps its error
	_, _ = w.out.WriteString(m.name)
	_, err := w.out.Write(m.data)
	return err
}

func (w *wire) read() (m message, err error) {
	if err := w.fill(headerBytes); err != nil {
		return m, err
	}
	if _, err := binary.Decode(w.buffer, binary.LittleEndian, &m.header); err != nil ||
		max(m.NameBytes, m.DataBytes) > maxPart {
		return m, errGarbled
	}
	if err := w.fill(int(m.NameBytes + m.DataBytes)); err != nil {
		return m, err
	}
	m.name, m.data = string(w.buffer[:m.NameBytes]), w.buffer[m.NameBytes:]
	if m.Op == opFail {
		reason := strings.FieldsFunc(string(m.data[:min(len(m.data), 1000)]), func(r rune) bool {
			return !unicode.IsPrint(r)
		})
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

func (a *attrs) encode() []byte {
	if a == nil {
		return nil
	}
	data, _ := binary.Append(nil, binary.LittleEndian, &a.inodeFields)
	add := func(text string) { data = append(binary.AppendUvarint(data, uint64(len(text))), text...) }
	add(a.target)
	for _, x := range a.xattrs {
		add(x.name)
		add(x.value)
	}
	return data
}

func decodeAttrs(data []byte) (*attrs, error) {
	a := &attrs{}
	n, err := binary.Decode(data, binary.LittleEndian, &a.inodeFields)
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
	for a.target = next(); len(data) > 0 && err == nil; {
		x := xattr{next(), next()}
		if a.xattrs = append(a.xattrs, x); x.name == "" || !travels(x.name) {
			return nil, errGarbled
		}
	}
	return a, err
}
