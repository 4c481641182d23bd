package archive

import (
	"archive/tar"
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"path"
	"strconv"
	"strings"
	"time"
)

const (
	maxHeaderBytes = 5 * maxRecordBytes // records, two long names and a map of holes

	typeVolumeLabel, typeDumpDir = 'V', 'D' // GNU's
)

// Reader reads a plain or gzipped archive that may be hostile. It gives io.EOF only at the end of a whole one.
type Reader struct {
	// Label is known after the first Next, and stays zero unless the archive is ours.
	Label Label
	// ForeignAttributes counts the attributes and ACLs that were dropped because Linux has no such kind.
	ForeignAttributes int64

	in        *bufio.Reader
	raw       bytes.Buffer // the headers of the current entry
	left, pad int64        // unread bytes of it
	started   bool
	ours      bool
	global    map[string]string
	owners    map[string]uint32 // by "user:NAME" and "group:NAME", for ACLs
	double    *appleDouble      // the previous entry, if it looked like one
}

// NewReader looks at the start of r.
func NewReader(r io.Reader) (*Reader, error) {
	in, err := uncompressed(r)
	return &Reader{in: in, global: map[string]string{}, owners: map[string]uint32{"user:root": 0, "group:root": 0}}, err
}

// Fill reads the next len(p) bytes of the current entry's Data.
func (r *Reader) Fill(p []byte) error {
	n, err := io.ReadFull(io.LimitReader(r.in, r.left), p)
	r.left -= int64(n)
	return explain(err)
}

// Next gives the next entry.
func (r *Reader) Next() (*Entry, error) {
	for {
		h, raw, err := r.header()
		if err != nil {
			return nil, err
		}
		switch h.Typeflag {
		case tar.TypeXGlobalHeader:
			r.noteGlobal(h.PAXRecords)
		case typeVolumeLabel:
			r.left, r.pad = h.Size, padding(h.Size)
		default:
			e, err := r.entry(h, raw)
			if err != nil {
				return nil, fmt.Errorf("entry %s: %w", Quote(h.Name), err)
			}
			return e, nil
		}
	}
}

// header leaves the parsing to archive/tar, and keeps the bytes: that package takes a cut between entries for the end.
func (r *Reader) header() (h *tar.Header, raw []byte, err error) {
	for _, unread := range []int64{r.left, r.pad} {
		if _, err := io.CopyN(io.Discard, r.in, unread); err != nil {
			return nil, nil, explain(err)
		}
	}
	r.left, r.pad = 0, 0
	r.raw.Reset()
	h, err = tar.NewReader(io.TeeReader(io.LimitReader(r.in, maxHeaderBytes), &r.raw)).Next()
	raw = r.raw.Bytes()
	switch {
	case errors.Is(err, io.EOF) && bytes.Equal(raw, zeros[:]):
		return nil, nil, cmp.Or(explain(onlyZeros(r.in)), io.EOF)
	case errors.Is(err, io.EOF) && len(bytes.Trim(raw, "\x00")) == 0 && r.started && !r.ours:
		return nil, nil, errors.New("the archive is truncated, or its maker wrote no end: copy or make it again. " +
			"If you know that it is whole, add 1024 zero bytes to it")
	case errors.Is(err, tar.ErrFieldTooLong) || len(raw) == maxHeaderBytes:
		return nil, nil, fmt.Errorf("an entry has over %d KiB of names or attributes: "+
			"pack the archive again without it", maxRecordBytes>>10)
	case errors.Is(err, tar.ErrHeader) && !r.started:
		return nil, nil, fmt.Errorf("%w: pack the files with `tar -C DIR -cf FILE .`", ErrNotTar)
	case errors.Is(err, io.ErrUnexpectedEOF) && !r.started && len(raw) < blockBytes:
		return nil, nil, errors.New("the archive is truncated, or is not a tar archive: it is shorter than one header")
	case errors.Is(err, tar.ErrHeader):
		return nil, nil, errors.New("the archive is damaged (a header is invalid): copy or make it again")
	case err != nil && strings.Contains(err.Error(), "sparse map too long"): // which has no exported value
		return nil, nil, errors.New("a file has too many holes to list: pack the archive again without --sparse")
	case err != nil && !errors.Is(err, tar.ErrInsecurePath):
		return nil, nil, explain(err)
	}
	r.started, r.pad = true, padding(int64(len(raw)))
	for describesNext(raw) {
		raw = raw[blockBytes+storedBytes(raw)+padding(storedBytes(raw)):]
	}
	return h, raw, nil
}

func (r *Reader) noteGlobal(records map[string]string) {
	text, labelled := strings.CutPrefix(records["comment"], labelPrefix)
	if labelled && json.Unmarshal([]byte(text), &r.Label) == nil {
		r.ours = true
	}
	for _, key := range []string{"uid", "gid", "mtime"} {
		if value, set := records[key]; set {
			r.global[key] = value
		}
	}
}

// inherited is a number of the header, unless only a global header has a record for it.
func (r *Reader) inherited(h *tar.Header, key string, own int64) int64 {
	whole, _, _ := strings.Cut(r.global[key], ".")
	if n, err := strconv.ParseInt(whole, 10, 64); err == nil && h.PAXRecords[key] == "" {
		return n
	}
	return own
}

func (r *Reader) entry(h *tar.Header, raw []byte) (e *Entry, err error) {
	uid, gid := r.inherited(h, "uid", int64(h.Uid)), r.inherited(h, "gid", int64(h.Gid))
	if min(uid, gid) < 0 || max(uid, gid) >= math.MaxUint32 {
		//nolint:staticcheck // a name
		return nil, fmt.Errorf("Linux has no owner %d:%d: pack it again with --owner and --group", uid, gid)
	}
	e = &Entry{
		Type: h.Typeflag, Link: h.Linkname, Mode: uint32(h.Mode & 0o7777), UID: uint32(uid), GID: uint32(gid),
		Modified: time.Unix(r.inherited(h, "mtime", h.ModTime.Unix()), int64(h.ModTime.Nanosecond())),
		Major:    uint32(h.Devmajor), Minor: uint32(h.Devminor),
	}
	e.Accessed = cmp.Or(h.AccessTime, e.Modified)
	if e.Path, err = cleanPath(h.Name); err != nil {
		return nil, err
	}
	switch h.Typeflag {
	case tar.TypeReg, tar.TypeCont, tar.TypeGNUSparse:
		e.Type, e.Size = tar.TypeReg, h.Size
		if e.Data, r.left, err = readExtents(h, raw); err != nil {
			return nil, err
		}
		if r.left != e.dataBytes() {
			return nil, errors.New("its size and its map of holes disagree: the archive is damaged")
		}
	case typeDumpDir:
		e.Type, r.left = tar.TypeDir, h.Size
	case tar.TypeLink:
		if e.Link, err = cleanPath(h.Linkname); err != nil {
			return nil, fmt.Errorf("it is a hard link to %s: %w", Quote(h.Linkname), err)
		}
	case tar.TypeDir, tar.TypeSymlink, tar.TypeFifo, tar.TypeChar, tar.TypeBlock:
	default:
		return nil, fmt.Errorf("its type, %q, is not supported: unpack the archive with the tar that made it, "+
			"and pack it again in one piece", h.Typeflag)
	}
	r.pad = padding(r.left)
	r.pairCompanion(e, h, raw)
	e.Xattrs, err = r.xattrs(h)
	return e, err
}

// cleanPath cleans a name, and refuses one that may lead out of the tree. As for tar, the tree is the root of an
// absolute name.
func cleanPath(name string) (string, error) {
	switch {
	case name == "":
		return "", errors.New("the name is empty: the archive is damaged")
	case len(name) > maxPathBytes+len(".//"):
		return "", fmt.Errorf("the path is longer than %d KiB", maxPathBytes>>10)
	case strings.Contains("/"+name+"/", "/../"):
		return "", errors.New("a name with \"..\" may lead outside the volume: pack the archive with `tar -C DIR .`")
	}
	return path.Clean("./" + name), nil
}
