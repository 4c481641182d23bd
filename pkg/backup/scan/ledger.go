package scan

import (
	"bufio"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"os"

	"github.com/localpath-csi/localpath-csi/pkg/host/linux"
)

// A ledger is a header, and then records in the order of the walk. Each has its length and its CRC before it.
// Nothing syncs it, so a reader stops at the first that is damaged.
const (
	ledgerFormat = 1
	ledgerBuffer = 256 << 10
	frameBytes   = 8
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

type ledgerHeader struct {
	Format     uint32
	BlockBytes int64
	Key        [16]byte // of the fingerprints
	Boot       [36]byte
}

// nextHeader goes on from the ledger that is there, and reports whether that is of this boot.
func nextHeader(dir *linux.Dir, name string, blockBytes int64) (next ledgerHeader, sameBoot bool, _ error) {
	boot, err := linux.BootID()
	if err != nil {
		return next, false, err
	}
	var old ledgerHeader
	if file, err := dir.Open(name, os.O_RDONLY); err == nil {
		_ = binary.Read(file, binary.LittleEndian, &old) // without a ledger, all is read
		file.Close()
	}
	next = ledgerHeader{Format: ledgerFormat, BlockBytes: blockBytes, Key: old.Key}
	if old.Format != next.Format || old.BlockBytes != blockBytes || old.Key == [16]byte{} {
		_, _ = rand.Read(next.Key[:]) // documented never to fail
	}
	copy(next.Boot[:], boot)
	return next, next == old, nil
}

type ledgerWriter struct {
	file    *os.File
	reserve func(int64, bool) error
	buffer  []byte
	bytes   int64
	records int
}

func newLedgerWriter(file *os.File, header ledgerHeader, reserve func(int64, bool) error) *ledgerWriter {
	buffer, _ := binary.Append(nil, binary.LittleEndian, header) // it has a fixed size
	return &ledgerWriter{file: file, reserve: reserve, buffer: buffer}
}

func (w *ledgerWriter) write(e *entry) error {
	start := len(w.buffer)
	w.buffer = e.encode(append(w.buffer, make([]byte, frameBytes)...))
	frame, record := w.buffer[start:], w.buffer[start+frameBytes:]
	binary.LittleEndian.PutUint32(frame, uint32(len(record)))
	binary.LittleEndian.PutUint32(frame[4:], crc32.Checksum(record, castagnoli))
	if w.records++; len(w.buffer) < ledgerBuffer {
		return nil
	}
	return w.flush()
}

func (w *ledgerWriter) flush() error {
	if err := w.reserve(int64(len(w.buffer)), false); err != nil {
		return err
	}
	w.bytes += int64(len(w.buffer))
	_, err := w.file.Write(w.buffer)
	w.buffer = w.buffer[:0]
	return err
}

var errLedgerDamaged = errors.New("the list of the volume's files was damaged on the disk: try again")

type ledgerReader struct {
	file   *os.File
	from   *bufio.Reader // nil once nothing more can be read
	bytes  int64
	buffer []byte
	ahead  *entry
}

// openLedger gives an empty ledger for one that is missing, or whose blocks are not comparable.
func openLedger(dir *linux.Dir, name string, want ledgerHeader) *ledgerReader {
	file, err := dir.Open(name, os.O_RDONLY)
	if err != nil {
		return &ledgerReader{}
	}
	r := &ledgerReader{file: file, from: bufio.NewReaderSize(file, ledgerBuffer)}
	if found, err := file.Stat(); err == nil {
		r.bytes = found.Size()
	}
	var header ledgerHeader
	if binary.Read(r.from, binary.LittleEndian, &header) != nil || header.Key != want.Key {
		r.from = nil
	}
	return r
}

func (r *ledgerReader) close() { _ = r.file.Close() }

// peek gives the next entry, or nil.
func (r *ledgerReader) peek() *entry {
	if r.ahead == nil && r.from != nil {
		if r.ahead = r.read(); r.ahead == nil {
			r.from = nil
		}
	}
	return r.ahead
}

func (r *ledgerReader) next() *entry {
	e := r.peek()
	r.ahead = nil
	return e
}

func (r *ledgerReader) read() *entry {
	var frame [frameBytes]byte
	_, err := io.ReadFull(r.from, frame[:])
	length := int(binary.LittleEndian.Uint32(frame[:]))
	if err != nil || length == 0 || int64(length) > r.bytes {
		return nil
	}
	r.buffer = append(r.buffer[:0], make([]byte, length)...)
	_, err = io.ReadFull(r.from, r.buffer)
	if err != nil || crc32.Checksum(r.buffer, castagnoli) != binary.LittleEndian.Uint32(frame[4:]) {
		return nil
	}
	return decodeEntry(r.buffer)
}

// find moves on in the current directory to a name, and gives its entry or nil. If that is a directory's, the reader
// is then inside it. A nil reader has no entries.
func (r *ledgerReader) find(name string) *entry {
	for r != nil {
		e := r.peek()
		if e == nil || e.isEnd() || e.name > name {
			break
		}
		if r.next(); e.name == name {
			return e
		}
		if e.isDir() {
			r.leave()
		}
	}
	return nil
}

// leave moves past the end of the current directory.
func (r *ledgerReader) leave() {
	for depth := 1; depth > 0; {
		switch e := r.next(); {
		case e == nil:
			return
		case e.isEnd():
			depth--
		case e.isDir():
			depth++
		}
	}
}
