package archive

import (
	"archive/tar"
	"path"
	"strings"
)

const appleDoubleMagic = "\x00\x05\x16\x07"

// appleDouble is a file "._NAME" in the format in which macOS keeps NAME's attributes.
type appleDouble struct {
	*Entry
	byBSDTar bool
}

// pairCompanion spots the "._NAME" that macOS's tar makes up right before NAME.
func (r *Reader) pairCompanion(e *Entry, h *tar.Header, raw []byte) {
	if r.double != nil && r.double.madeUpFor(e, h) {
		e.Companion = r.double.Path
	}
	r.double = nil
	if !r.ours && e.Type == tar.TypeReg && r.left >= int64(len(appleDoubleMagic)) &&
		strings.HasPrefix(path.Base(e.Path), "._") {
		if start, _ := r.in.Peek(len(appleDoubleMagic)); string(start) == appleDoubleMagic { // Fill meets the same end
			r.double = &appleDouble{Entry: e, byBSDTar: raw[modeAt+6] == ' '} // others end a number with NUL
		}
	}
}

// madeUpFor wants a sign of macOS's tar, since a Mac also leaves real files of that name and format on shared disks.
// That tar is bsdtar, gives both entries one owner, mode and time, and in newer versions records Apple's attributes.
func (d *appleDouble) madeUpFor(e *Entry, h *tar.Header) bool {
	if e.Path != path.Join(path.Dir(d.Path), path.Base(d.Path)[2:]) {
		return false
	}
	return hasAppleRecords(h) ||
		d.byBSDTar && d.UID == e.UID && d.GID == e.GID && d.Mode == e.Mode && d.Modified.Unix() == e.Modified.Unix()
}

func hasAppleRecords(h *tar.Header) bool {
	for key := range h.PAXRecords {
		if strings.HasPrefix(key, bsdXattr+"com.apple.") || strings.HasPrefix(key, gnuXattr+"com.apple.") {
			return true
		}
	}
	return false
}
