package archive

import (
	"archive/tar"
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"
)

// Writer writes a PAX archive. It makes its own headers, because archive/tar cannot write holes.
type Writer struct {
	out *bufio.Writer // which keeps its first error, so only an entry's last write is checked
}

// NewWriter begins an archive.
func NewWriter(w io.Writer, label Label) *Writer {
	// The struct hides ReadFrom, which would bypass the buffer
	writer := &Writer{out: bufio.NewWriterSize(struct{ io.Writer }{w}, bufferBytes)}
	text, _ := json.Marshal(label) // numbers and booleans cannot fail
	writer.extension(tar.TypeXGlobalHeader, "pax_global_header", record("comment", labelPrefix+string(text)))
	return writer
}

// Close marks the archive as whole.
func (w *Writer) Close() error {
	_, _ = w.out.Write(zeros[:])
	return w.out.Flush()
}

// Add writes an entry, with its Data from content.
func (w *Writer) Add(e *Entry, content io.ReaderAt) error {
	name, link := "./"+e.Path, e.Link
	switch {
	case e.Path == ".":
		name = "./"
	case e.Type == tar.TypeDir:
		name += "/"
	case e.Type == tar.TypeLink:
		link = "./" + link
	}
	records := record("mtime", paxTime(e.Modified)) + record("atime", paxTime(e.Accessed)) + xattrRecords(e.Xattrs)
	holes := ""
	if e.dataBytes() < e.Size {
		holes = sparseMap(e)
		records += record("GNU.sparse.major", "1") + record("GNU.sparse.minor", "0") +
			record("GNU.sparse.realsize", strconv.FormatInt(e.Size, 10))
		if isASCII(name) { // a tar that knows no holes then unpacks the packed form under another name
			records += record("GNU.sparse.name", name)
			name = "./GNUSparseFile.0/" + path.Base(name)
			name = name[:min(len(name), nameBytes)]
		}
	}
	stored := int64(len(holes)) + e.dataBytes()
	records += largeNumber("uid", int64(e.UID), 7) + largeNumber("gid", int64(e.GID), 7) +
		largeNumber("size", stored, 11) + longText("path", name) + longText("linkpath", link)
	if len(e.Path) > maxPathBytes || len(records) > maxRecordBytes {
		return fmt.Errorf("an archive takes %d KiB of path and %d KiB of attributes for one file", maxPathBytes>>10,
			maxRecordBytes>>10)
	}
	w.extension(tar.TypeXHeader, "./PaxHeaders/entry", records)
	w.longBytes(tar.TypeGNULongLink, link)
	w.longBytes(tar.TypeGNULongName, name)
	_, _ = w.out.Write(header(e, name, link, stored))
	_, _ = w.out.WriteString(holes)
	for _, extent := range e.Data {
		data := io.NewSectionReader(content, extent.Offset, extent.Length)
		if _, err := io.CopyN(w.out, data, extent.Length); err != nil {
			return err
		}
	}
	_, err := w.out.Write(zeros[:padding(stored)])
	return err
}

func (w *Writer) extension(kind byte, name, content string) {
	_, _ = w.out.Write(header(&Entry{Type: kind, Mode: 0o644}, name, "", int64(len(content))))
	_, _ = w.out.WriteString(content)
	_, _ = w.out.Write(zeros[:padding(int64(len(content)))])
}

// longBytes writes a long name that is not ASCII in GNU's older way, which keeps bytes as they are.
// A PAX record would be converted to the reader's locale, and the record that forbids that makes GNU tar warn.
func (w *Writer) longBytes(kind byte, name string) {
	if len(name) > nameBytes && !isASCII(name) {
		w.extension(kind, "././@LongLink", name+"\x00")
	}
}

func longText(key, name string) string {
	if len(name) > nameBytes && isASCII(name) {
		return record(key, name)
	}
	return ""
}

func largeNumber(key string, n int64, octalDigits int) string {
	if n>>(3*octalDigits) == 0 {
		return ""
	}
	return record(key, strconv.FormatInt(n, 10))
}

func isASCII(text string) bool {
	return !strings.ContainsFunc(text, func(r rune) bool { return r >= utf8.RuneSelf })
}

// record is "LENGTH KEY=VALUE\n", where the length counts its own digits.
func record(key, value string) string {
	rest := " " + key + "=" + value + "\n"
	length := len(rest)
	for length != len(rest)+len(strconv.Itoa(length)) {
		length++
	}
	return strconv.Itoa(length) + rest
}

func paxTime(t time.Time) string {
	if t.Unix() < 0 && t.Nanosecond() > 0 {
		return fmt.Sprintf("-%d.%09d", -t.Unix()-1, 1e9-t.Nanosecond())
	}
	return fmt.Sprintf("%d.%09d", t.Unix(), t.Nanosecond())
}

func header(e *Entry, name, link string, stored int64) []byte {
	block := make([]byte, blockBytes)
	copy(block[:nameBytes], name)
	copy(block[linkAt:magicAt], link)
	copy(block[magicAt:], "ustar\x0000")
	block[typeAt] = e.Type
	for at, n := range map[int]uint32{modeAt: e.Mode, uidAt: e.UID, gidAt: e.GID, majorAt: e.Major, minorAt: e.Minor} {
		putNumber(block[at:at+8], int64(n))
	}
	putNumber(block[sizeAt:timeAt], stored)
	putNumber(block[timeAt:checksumAt], max(e.Modified.Unix(), 0))
	setChecksum(block)
	return block
}

func setChecksum(block []byte) {
	copy(block[checksumAt:typeAt], "        ")
	var sum int64
	for _, b := range block {
		sum += int64(b)
	}
	putNumber(block[checksumAt:typeAt-1], sum)
}

func putNumber(field []byte, n int64) {
	base, digits, zero := int64(8), field[:len(field)-1], byte('0')
	field[len(field)-1] = 0
	if n>>(3*len(digits)) != 0 {
		base, digits, zero, field[0] = 256, field[1:], 0, 0x80
	}
	for i := range slices.Backward(digits) {
		digits[i], n = zero+byte(n%base), n/base
	}
}
