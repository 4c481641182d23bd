package tartree

import (
	"archive/tar"
	"bytes"
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/localpath-csi/localpath-csi/pkg/archive"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestOtherTarsUnpackOurArchive(t *testing.T) {
	source := sampleTree(t)
	testenv.Write(t, source+"/\xff\xfe", "a name that is not UTF-8")
	testenv.Write(t, source+"/"+strings.Repeat("\xff", 200), "and a long one")
	packed := packTar(t, source)
	for program, flags := range map[string][]string{
		"tar": {"--xattrs", "--xattrs-include=*", "--acls"}, "bsdtar": nil,
	} {
		t.Run(program, func(t *testing.T) {
			to := testenv.TempDir(t)
			runTar(t, packed, program, append(flags, "-xpf", "-", "-C", to)...)
			want, got := listTree(t, source, allDetails), listTree(t, to, allDetails)
			if program == "bsdtar" { // which gives the folder that it unpacks in no time
				got["."] = want["."]
			}
			if differences := diffListings(want, got); differences != "" {
				t.Error(differences)
			}
			wantHoles(t, to+"/sparse")
			wantHoles(t, to+"/spärse")
		})
	}
}

func TestWeUnpackOtherTarsArchives(t *testing.T) {
	source := sampleTree(t)
	for command, detail := range map[string]formatDetail{
		"tar -S":                                      {},
		"tar -Sz --format=oldgnu":                     {},
		"tar -S --format=posix --xattrs --acls":       allDetails,
		"tar --format=posix --sparse-version=0.0":     {nanoseconds: true},
		"tar --format=posix --sparse-version=0.1":     {nanoseconds: true},
		"tar -S --label=monday --listed-incremental=": {},
		"bsdtar":                 {xattrs: true},
		"bsdtar -z --format=pax": allDetails,
		"bsdtar --format=pax --options=xattrheader=LIBARCHIVE": allDetails,
	} {
		t.Run(command, func(t *testing.T) {
			to := testenv.TempDir(t)
			if strings.HasSuffix(command, "=") {
				command += testenv.TempDir(t) + "/state"
			}
			words := strings.Fields(command)
			_, err := unpackTar(t, runTar(t, nil, words[0], append(words[1:], "-cf", "-", "-C", source, ".")...), to)
			testenv.Must(t, err)
			wantSameAfterTar(t, source, to, detail)
			wantHoles(t, to+"/sparse")
		})
	}
}

func TestRandomTreesSurviveAnArchive(t *testing.T) {
	testenv.NeedRoot(t)
	rapid.Check(t, func(r *rapid.T) {
		source, to := drawTree(t, r, -1e18), testenv.TempDir(t)
		if _, err := unpackTar(t, packTar(t, source), to); err != nil {
			r.Fatal(err)
		}
		if differences := diffListings(listTree(t, source, allDetails),
			listTree(t, to, allDetails)); differences != "" {
			r.Fatal(differences)
		}
	})
}

// drawTree makes a tree with no time before earliest, in nanoseconds.
func drawTree(t *testing.T, r *rapid.T, earliest int64) string {
	names := rapid.Map(rapid.SliceOfN(rapid.ByteRange(1, 255), 1, 130), func(name []byte) string {
		return strings.ReplaceAll(string(name), "/", "_")
	})
	source := testenv.TempDir(t)
	dirs, files := []string{source}, []string(nil)
	for i := range rapid.IntRange(0, 25).Draw(r, "entries") {
		path := rapid.SampledFrom(dirs).Draw(r, "parent") + "/" + names.Draw(r, "name") + fmt.Sprint("-", i)
		switch kind := rapid.SampledFrom([]string{"file", "dir", "symlink", "link", "fifo"}).Draw(r, "kind"); {
		case kind == "link" && len(files) > 0:
			testenv.Must(t, os.Link(rapid.SampledFrom(files).Draw(r, "target"), path))
		case kind == "symlink":
			testenv.Must(t, os.Symlink("./"+names.Draw(r, "text"), path))
			files = append(files, path)
		case kind == "fifo":
			testenv.Must(t, unix.Mkfifo(path, 0o600))
		case kind == "dir":
			testenv.Must(t, os.Mkdir(path, 0o700))
			dirs = append(dirs, path)
			drawAttributes(t, r, path)
		default:
			drawFile(t, r, path)
			files = append(files, path)
			drawAttributes(t, r, path)
		}
		when := unix.NsecToTimespec(rapid.Int64Range(earliest, 2e18).Draw(r, "time"))
		testenv.Must(t,
			unix.UtimesNanoAt(unix.AT_FDCWD, path, []unix.Timespec{when, when}, unix.AT_SYMLINK_NOFOLLOW))
	}
	return source
}

func drawFile(t *testing.T, r *rapid.T, path string) {
	file, err := os.Create(path)
	testenv.Must(t, err)
	defer file.Close()
	testenv.Must(t, file.Truncate(rapid.Int64Range(0, 1<<17).Draw(r, "size")))
	for _, offset := range rapid.SliceOfN(rapid.Int64Range(0, 1<<17), 0, 4).Draw(r, "offsets") {
		_, err := file.WriteAt(rapid.SliceOf(rapid.Byte()).Draw(r, "data"), offset)
		testenv.Must(t, err)
	}
}

func drawAttributes(t *testing.T, r *rapid.T, path string) {
	owner := rapid.IntRange(0, 1<<32-2)
	testenv.Must(t, os.Chown(path, owner.Draw(r, "uid"), owner.Draw(r, "gid")))
	if rapid.Bool().Draw(r, "xattrs") {
		name := "user." + rapid.StringMatching(`[a-z=%é\n ]{1,9}(%3D)?`).Draw(r, "xattr")
		testenv.Must(t, unix.Setxattr(path, name, rapid.SliceOf(rapid.Byte()).Draw(r, "value"), 0))
		testenv.Must(t, unix.Setxattr(path, archive.AccessACL, []byte(sampleACL), 0))
	}
	testenv.Must(t, unix.Chmod(path, rapid.Uint32Range(0, 0o7777).Draw(r, "mode")))
}

func TestAPathLongerThanLinuxTakesSurvivesAnArchive(t *testing.T) {
	testenv.NeedRoot(t)
	deep := strings.Repeat(strings.Repeat("d", 50)+"/", 200) + "file"
	first, second := testenv.TempDir(t), testenv.TempDir(t)
	_, err := unpackTar(t, craftTar(t, tar.Header{Name: deep, Linkname: "bottom"},
		tar.Header{Name: "top", Typeflag: tar.TypeLink, Linkname: deep}), first)
	testenv.Must(t, err)
	_, err = unpackTar(t, packTar(t, first), second)
	testenv.Must(t, err)
	testenv.WantFile(t, second+"/top", "bottom")
	if names := testenv.Run(t, "find", second, "-links", "2", "-type", "f", "-printf",
		"%P\n"); !strings.Contains(names, deep) {
		t.Errorf("the deep name is gone: %q", names)
	}
}

func TestAnImageSurvivesAnArchive(t *testing.T) {
	source, to := sampleTree(t), testenv.TempDir(t)
	from, image := openPlace(t, source), openPlace(t, to)
	from.Name, image.Name = "sparse", "image"
	var packed bytes.Buffer
	_, err := Pack(t.Context(), &packed, from, archive.Label{Size: sparseBytes, Block: true})
	testenv.Must(t, err)
	want, err := os.ReadFile(source + "/sparse")
	testenv.Must(t, err)
	if !bytes.Equal(runTar(t, packed.Bytes(), "tar", "-xOf", "-", "./disk.img"), want) {
		t.Error("tar gives another image")
	}
	for _, c := range []struct {
		packed  []byte
		size    int64
		refusal string
	}{
		{packed.Bytes(), sparseBytes, ""},
		{packed.Bytes(), sparseBytes - 1, "no space"},
		{packTar(t, source), sparseBytes, "one file"},
		{craftTar(t), sparseBytes, "no image"},
	} {
		testenv.Write(t, to+"/image", "")
		testenv.Must(t, os.Truncate(to+"/image", c.size))
		_, err := Unpack(t.Context(), bytes.NewReader(c.packed), image, nil)
		if got, _ := os.ReadFile(to + "/image"); c.refusal == "" && (err != nil || !bytes.Equal(got, want)) {
			t.Errorf("the image differs (%v)", err)
		} else if !strings.Contains(fmt.Sprint(err), c.refusal) {
			t.Errorf("got %v, want %q", err, c.refusal)
		}
	}
}
