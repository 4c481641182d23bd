package archive

import (
	"archive/tar"
	"bufio"
	"bytes"
	"errors"
	"io"
)

// ErrBrokeOff says that an archive stopped before its end.
var ErrBrokeOff = errors.New("the archive broke off before its end")

// Relay passes on what a Writer wrote. It writes the archive's end only after confirm has accepted the whole length.
// GNU tar takes a stream that stops between entries for whole. So after a failure, the output stops inside one.
func Relay(to io.Writer, from io.Reader, confirm func(length int64) error) error {
	in, out := bufio.NewReaderSize(from, bufferBytes), bufio.NewWriterSize(struct{ io.Writer }{to}, bufferBytes)
	defer func() { _ = out.Flush() }() // after a failure, which is the one to report
	block := make([]byte, blockBytes)
	for length := int64(0); ; {
		_, err := io.ReadFull(in, block)
		if err == nil && bytes.Equal(block, zeros[:blockBytes]) {
			if _, err = io.ReadFull(in, block); err == nil {
				err = confirm(length + endBytes)
			}
			if err == nil {
				_, _ = out.Write(zeros[:])
				return out.Flush()
			}
		}
		if err != nil {
			if length > 0 {
				marker := header(&Entry{Type: tar.TypeReg, Mode: 0o600}, "./THE-EXPORT-BROKE-OFF", "", blockBytes)
				_, _ = out.Write(marker)
			}
			return brokeOff(err)
		}
		_, _ = out.Write(block) // out keeps its error for the next write
		stored := storedBytes(block) + padding(storedBytes(block))
		if _, err := io.CopyN(out, in, stored); err != nil {
			return brokeOff(err)
		}
		length += blockBytes + stored
	}
}

func brokeOff(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return ErrBrokeOff
	}
	return err
}
