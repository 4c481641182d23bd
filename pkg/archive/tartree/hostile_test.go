package tartree

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"maps"
	"os"
	"strings"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/archive"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestNoEntryReachesOutsideTheVolume(t *testing.T) {
	testenv.NeedRoot(t)
	base := testenv.TempDir(t)
	decoy := base + "/decoy"
	testenv.Write(t, decoy+"/keep", "precious")
	before := listTree(t, decoy, allDetails)
	file := func(name string) tar.Header { return tar.Header{Name: name, Linkname: "spoilt", Uid: 5} }
	symlink := func(name, to string) tar.Header {
		return tar.Header{Name: name, Typeflag: tar.TypeSymlink, Linkname: to, Uid: 5}
	}
	link := func(name, to string) tar.Header {
		return tar.Header{Name: name, Typeflag: tar.TypeLink, Linkname: to, Uid: 5}
	}
	dir := func(name string) tar.Header { return tar.Header{Name: name, Typeflag: tar.TypeDir, Uid: 5} }
	for i, c := range []struct {
		entries []tar.Header
		refusal string // empty if all lands inside
	}{
		{[]tar.Header{file("../decoy/keep")}, "outside"},
		{[]tar.Header{file("a/../../decoy/new")}, "outside"},
		{[]tar.Header{file("/../decoy/keep")}, "outside"},
		{[]tar.Header{symlink("/s", decoy), file("//s/keep")}, "outside"},
		{[]tar.Header{symlink("/", decoy), file("keep")}, "root"},
		{[]tar.Header{symlink("s", decoy), file("s/keep")}, "outside"},
		{[]tar.Header{symlink("s", ".."), file("s/decoy/made/new")}, "outside"},
		{[]tar.Header{dir("s"), symlink("s", decoy), file("s/keep")}, "outside"},
		{[]tar.Header{link("l", "../decoy/keep")}, "outside"},
		{[]tar.Header{link("l", decoy+"/keep")}, "outside"},
		{[]tar.Header{symlink("s", decoy), link("l", "s/keep")}, "outside"},
		{[]tar.Header{symlink(".", decoy), file("keep")}, "root"},
		{[]tar.Header{file("d/f"), symlink("d", decoy)}, "holds files"},
		{[]tar.Header{file(strings.Repeat("n", 256))}, "255 bytes"},
		{[]tar.Header{file(decoy + "/keep"), link("l", decoy+"/keep"), dir("/")}, ""},
		{[]tar.Header{symlink("s", decoy+"/keep"), file("s")}, ""},
		{[]tar.Header{symlink("s", decoy), dir("s"), file("s/keep")}, ""},
		{[]tar.Header{symlink("s", decoy+"/keep"), link("l", "s"), file("l")}, ""},
	} {
		_, err := unpackTar(t, craftTar(t, c.entries...), fmt.Sprint(base, "/", i))
		if (err == nil) != (c.refusal == "") || !strings.Contains(fmt.Sprint(err), c.refusal) {
			t.Errorf("case %d: got %v, want %q", i, err, c.refusal)
		}
		if differences := diffListings(before, listTree(t, decoy, allDetails)); differences != "" {
			t.Fatalf("case %d: %s", i, differences)
		}
	}
}

func TestAnArchiveMakesNoDevices(t *testing.T) {
	testenv.NeedRoot(t)
	const unassigned = 60 // a major number that Linux gives to no driver
	to := testenv.TempDir(t)
	leftOut, err := unpackTar(t, craftTar(t,
		tar.Header{Name: "block", Typeflag: tar.TypeBlock, Devmajor: unassigned},
		tar.Header{Name: "char", Typeflag: tar.TypeChar, Devmajor: unassigned},
		tar.Header{Name: "twin", Typeflag: tar.TypeLink, Linkname: "block"},
		tar.Header{Name: "file"}), to)
	testenv.Must(t, errors.Join(err, testenv.Holds(to, "file")))
	if !maps.Equal(leftOut, LeftOut{kindDevices: 3}) {
		t.Errorf("left out %v", leftOut)
	}
}

func TestAFileTooLongForItsFilesystemIsRefused(t *testing.T) {
	to := testenv.NewFilesystem(t, "ext4", 16<<20)
	var packed bytes.Buffer
	w := archive.NewWriter(&packed, archive.Label{})
	testenv.Must(t, errors.Join(w.Add(&archive.Entry{Path: "holes", Type: tar.TypeReg, Size: 1 << 60}, nil), w.Close()))
	if _, err := unpackTar(t, packed.Bytes(), to.Path); !strings.Contains(fmt.Sprint(err), "no file that long") {
		t.Error(err)
	}
}

func TestAnArchiveTakesNoRoomThatItWasRefused(t *testing.T) {
	testenv.NeedRoot(t)
	to, full, room := testenv.TempDir(t), errors.New("full"), int64(2<<20)
	packed := craftTar(t, tar.Header{Name: "large", Linkname: strings.Repeat("x", 4<<20)})
	_, err := Unpack(t.Context(), bytes.NewReader(packed), openPlace(t, to), func(bytes int64, _ bool) error {
		if room -= bytes; room < 0 {
			return full
		}
		return nil
	})
	written, _ := os.ReadFile(to + "/large")
	if !errors.Is(err, full) || len(written) > 2<<20 {
		t.Errorf("got %v after %d bytes", err, len(written))
	}
}
