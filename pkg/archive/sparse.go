package archive

import (
	"archive/tar"
	"fmt"
	"strconv"
	"strings"
)

// So many pairs of the longest numbers still fit in maxRecordBytes.
const maxExtents = 26000

// Extents collects a file's Data. Where there are more holes than an archive can list, the smallest count as data.
type Extents struct {
	List      []Extent
	leastHole int64
}

// Add takes the next extent.
func (x *Extents) Add(next Extent) {
	x.join(next)
	for len(x.List) > maxExtents {
		all := x.List
		x.List, x.leastHole = all[:0], max(2*x.leastHole, 8<<10)
		for _, extent := range all {
			x.join(extent)
		}
	}
}

func (x *Extents) join(next Extent) {
	if len(x.List) > 0 {
		if last := &x.List[len(x.List)-1]; next.Offset-last.Offset-last.Length < x.leastHole {
			last.Length = next.Offset + next.Length - last.Offset
			return
		}
	}
	x.List = append(x.List, next)
}

// sparseMap is what precedes a file's data in GNU's format 1.0. Its empty last extent gives the file its length.
func sparseMap(e *Entry) string {
	text := fmt.Appendf(nil, "%d\n", len(e.Data)+1)
	for _, extent := range e.Data {
		text = fmt.Appendf(text, "%d\n%d\n", extent.Offset, extent.Length)
	}
	text = fmt.Appendf(text, "%d\n0\n", e.Size)
	return string(append(text, zeros[:padding(int64(len(text)))]...))
}

// readExtents finds a file's Data, and how many bytes follow in the archive. raw is all that archive/tar read from its
// header on. That package checks the map, but only gives holes as zeros, which would take days for a large one.
func readExtents(h *tar.Header, raw []byte) (data []Extent, stored int64, err error) {
	stored = storedBytes(raw)
	if text := h.PAXRecords["size"]; text != "" {
		stored, _ = strconv.ParseInt(text, 10, 64)
	}
	var numbers []string
	switch version := h.PAXRecords["GNU.sparse.major"] + "." + h.PAXRecords["GNU.sparse.minor"]; {
	case h.Typeflag == tar.TypeGNUSparse:
		data = oldExtents(nil, raw[386:482])
		for more := raw[blockBytes:]; len(more) > 0; more = more[blockBytes:] {
			data = oldExtents(data, more[:504])
		}
	case version == "1.0":
		lines := strings.Split(string(raw[blockBytes:]), "\n")
		count, _ := strconv.Atoi(lines[0])
		numbers = lines[1 : 1+2*count]
		stored -= int64(len(raw) - blockBytes)
	case version == "0.0" || version == "0.1" || version == "." && h.PAXRecords["GNU.sparse.map"] != "":
		numbers = strings.Split(h.PAXRecords["GNU.sparse.map"], ",")
	case version == ".":
		data = []Extent{{0, h.Size}}
	default:
		return nil, 0, fmt.Errorf("its holes are in the unknown format %q: pack it again without --sparse", version)
	}
	for ; len(numbers) >= 2; numbers = numbers[2:] {
		offset, _ := strconv.ParseInt(numbers[0], 10, 64)
		length, _ := strconv.ParseInt(numbers[1], 10, 64)
		data = append(data, Extent{offset, length})
	}
	return data, stored, nil
}

func oldExtents(data []Extent, table []byte) []Extent {
	for ; len(table) > 0 && table[0] != 0; table = table[24:] {
		data = append(data, Extent{number(table[:12]), number(table[12:24])})
	}
	return data
}
