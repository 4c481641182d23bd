package archive

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"math"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/iotest"
	"time"
)

var sampleLabel = Label{Size: 1 << 30, Hard: true}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func sample(t testing.TB) []byte {
	var packed bytes.Buffer
	w, content := NewWriter(&packed, sampleLabel), strings.NewReader(strings.Repeat("data", 4096))
	acl, err := parseACL("user::rw-,user:7:r--,group::r--,mask::r--,other::---", nil)
	must(t, err)
	for _, e := range []Entry{
		{Path: ".", Type: tar.TypeDir},
		{
			Path: "file", Type: tar.TypeReg, Size: 700, Data: []Extent{{0, 700}}, Xattrs: map[string]string{
				"user.a": "b", AccessACL: aclXattr(acl),
			},
		},
		{Path: "sparse", Type: tar.TypeReg, Size: 1 << 40, Data: []Extent{{4096, 512}}},
		{Path: strings.Repeat("é", 80), Type: tar.TypeSymlink, Link: strings.Repeat("x", 150)},
		{Path: "twin", Type: tar.TypeLink, Link: "file"},
	} {
		e.Modified, e.Accessed = time.Unix(1e9, 1), time.Unix(1e9, 2)
		must(t, w.Add(&e, content))
	}
	must(t, w.Close())
	return packed.Bytes()
}

func gzipped(t testing.TB, plain []byte) []byte {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, err := w.Write(plain)
	must(t, errors.Join(err, w.Close()))
	return packed.Bytes()
}

func check(packed []byte) error {
	_, _, err := Measure(bytes.NewReader(packed), Limit{})
	return err
}

func TestAnArchiveCutAtAnyByteIsRefused(t *testing.T) {
	for _, whole := range [][]byte{sample(t), gzipped(t, sample(t))} {
		must(t, check(whole))
		for length := 1; length < len(whole); length++ {
			if len(whole) > 2048 && (length+1)%(blockBytes/2) > 2 { // of the plain one, only around each half block
				continue
			}
			if err := check(whole[:length]); !strings.Contains(fmt.Sprint(err), "truncated") {
				t.Fatalf("%d of %d bytes: %v", length, len(whole), err)
			}
		}
	}
}

func TestWhatIsNoWholeArchiveIsNamed(t *testing.T) {
	spoil := func(packed []byte, at int) []byte {
		packed[(at+len(packed))%len(packed)]++
		return packed
	}
	for phrase, packed := range map[string][]byte{
		"empty":               nil,
		"not a tar archive":   bytes.Repeat([]byte("text\n"), 500),
		"wrote no end":        sample(t)[2*blockBytes : len(sample(t))-endBytes],
		"MiB of zeros":        append(sample(t), make([]byte, maxPaddingBytes+1)...),
		"more data follows":   slices.Concat(sample(t), sample(t)),
		"a header is invalid": spoil(sample(t), 2*blockBytes),
		"invalid checksum":    spoil(gzipped(t, sample(t)), -6),
	} {
		if err := check(packed); !strings.Contains(fmt.Sprint(err), phrase) {
			t.Errorf("got %v, want %q", err, phrase)
		}
	}
}

func TestAnArchivePassesOnlyWithinItsLimit(t *testing.T) {
	const content = 700 + 512 + 5*blockBytes // and a terabyte of holes
	whole, tooMuch := sample(t), errors.New("too much")
	passed, err := io.ReadAll(Checked(t.Context(), bytes.NewReader(whole), Limit{content, tooMuch}))
	if err != nil || !bytes.Equal(passed, whole) {
		t.Errorf("%d of %d bytes passed (%v)", len(passed), len(whole), err)
	}
	_, err = io.ReadAll(Checked(t.Context(), bytes.NewReader(whole), Limit{content - 1, tooMuch}))
	if !errors.Is(err, tooMuch) {
		t.Error(err)
	}
	onlyHeader := header(&Entry{Type: tar.TypeReg}, "bomb", "", math.MaxInt64)
	if _, _, err := Measure(bytes.NewReader(onlyHeader), Limit{1 << 40, tooMuch}); !errors.Is(err, tooMuch) {
		t.Errorf("a file is not refused at its header: %v", err)
	}
}

func TestPeekLosesNothing(t *testing.T) {
	for _, whole := range [][]byte{slices.Concat(sample(t), make([]byte, 3*bufferBytes)), gzipped(t, sample(t))} {
		label, all, err := Peek(bytes.NewReader(whole))
		must(t, err)
		if again, err := io.ReadAll(all); err != nil || label != sampleLabel || !bytes.Equal(again, whole) {
			t.Errorf("got %+v and %d of %d bytes (%v)", label, len(again), len(whole), err)
		}
	}
}

func TestAnArchiveThatIsGzippedOnItsWayIsWholeOnlyIfItWas(t *testing.T) {
	whole, broken := sample(t), errors.New("its source failed")
	sent, err := io.ReadAll(Gzipped(t.Context(), bytes.NewReader(whole)))
	if damage := check(sent); err != nil || damage != nil || len(sent) > len(whole)/2 {
		t.Errorf("%d of %d bytes were sent: %v, %v", len(sent), len(whole), err, damage)
	}
	sent, err = io.ReadAll(Gzipped(t.Context(), io.MultiReader(bytes.NewReader(whole), iotest.ErrReader(broken))))
	if damage := check(sent); !errors.Is(err, broken) || damage == nil {
		t.Errorf("the sender got %v, and the receiver %v", err, damage)
	}
}

func TestAFailedRelayDoesNotLookWhole(t *testing.T) {
	whole := sample(t)
	var passed bytes.Buffer
	must(t, Relay(&passed, bytes.NewReader(whole), func(length int64) error {
		if length != int64(len(whole)) {
			return fmt.Errorf("counted %d bytes of %d", length, len(whole))
		}
		return nil
	}))
	if !bytes.Equal(passed.Bytes(), whole) {
		t.Fatal("a whole archive was changed")
	}
	for length := blockBytes; length <= len(whole); length += blockBytes {
		passed.Reset()
		if Relay(&passed, bytes.NewReader(whole[:length]), func(int64) error {
			return errors.New("no")
		}) == nil || check(passed.Bytes()) == nil {
			t.Errorf("we take a relay of %d bytes for whole", length)
		}
		list := exec.CommandContext(t.Context(), "tar", "-tf", "-")
		list.Stdin = &passed
		if _, failed := errors.AsType[*exec.ExitError](list.Run()); !failed {
			t.Errorf("tar does not refuse a relay of %d bytes", length)
		}
	}
}

func TestTooManyHolesAreMergedAndNoDataIsLost(t *testing.T) {
	var merged Extents
	const count, step = 3 * maxExtents, 3 * 4096
	offset := func(i int64) int64 { return i*step + i/8<<20 }
	for i := range int64(count) {
		merged.Add(Extent{offset(i), 4096})
	}
	if len(merged.List) > maxExtents || len(merged.List) < count/8 {
		t.Fatalf("%d extents are left", len(merged.List))
	}
	rest := merged.List
	for i := range int64(count) {
		if rest[0].Offset+rest[0].Length <= offset(i) {
			rest = rest[1:]
		}
		if rest[0].Offset > offset(i) || rest[0].Offset+rest[0].Length < offset(i)+4096 {
			t.Fatalf("the data at %d is not in %v", offset(i), rest[0])
		}
	}
}

// reseal corrects the checksum of whatever looks like a header, so that the fuzzer's changes get past it.
func reseal(packed []byte) []byte {
	packed = bytes.Clone(packed)
	for block := range slices.Chunk(packed, blockBytes) {
		if len(block) == blockBytes && bytes.HasPrefix(block[magicAt:], []byte("ustar")) {
			setChecksum(block)
		}
	}
	return packed
}

func FuzzReader(f *testing.F) {
	f.Add(sample(f))
	f.Add(gzipped(f, sample(f)))
	for _, records := range []string{
		record("GNU.sparse.major", "0") + record("GNU.sparse.minor", "1") + record("GNU.sparse.size", "9") +
			record("GNU.sparse.numblocks", "1") + record("GNU.sparse.map", "4,2"),
		record("LIBARCHIVE.xattr.user.a%20b", "Yg") + record("SCHILY.acl.default", "user::rwx,user:bob:r--:7"),
		record("path", "a/../../b") + record("uid", "-1"),
	} {
		var packed bytes.Buffer
		w := NewWriter(&packed, Label{})
		w.extension(tar.TypeXHeader, "x", records)
		w.extension(tar.TypeReg, "._file", "ab")
		must(f, w.Close())
		f.Add(packed.Bytes())
	}
	f.Fuzz(func(t *testing.T, packed []byte) {
		in, err := NewReader(bytes.NewReader(reseal(packed)))
		for err == nil {
			var e *Entry
			if e, err = in.Next(); err != nil {
				return
			}
			if !filepath.IsLocal(e.Path) || path.Clean(e.Path) != e.Path ||
				e.Type == tar.TypeLink && !filepath.IsLocal(e.Link) {
				t.Fatalf("%+v leads outside", e)
			}
			end := int64(0)
			for _, extent := range e.Data {
				if extent.Offset < end || extent.Length < 0 || extent.Length > e.Size-extent.Offset {
					t.Fatalf("%+v has data outside its file, or out of order", e)
				}
				end = extent.Offset + extent.Length
			}
			err = in.Fill(make([]byte, min(e.dataBytes(), 100)))
		}
	})
}
