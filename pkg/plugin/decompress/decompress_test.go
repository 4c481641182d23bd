package decompress

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"pgregory.net/rapid"

	"github.com/localpath-csi/localpath-csi/pkg/archive"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

var compressors = []string{"gzip", "zstd", "xz -0", "bzip2 -1", "pigz", "pzstd", "pbzip2 -b1"}

func TestMain(m *testing.M) {
	testenv.SeedProperties(30)
	m.Run()
}

func pipe(t *testing.T, input []byte, command string) []byte {
	t.Helper()
	words := strings.Fields(command)
	testenv.NeedProgram(t, words[0])
	cmd := exec.CommandContext(t.Context(), words[0], words[1:]...)
	cmd.Stdin = bytes.NewReader(input)
	output, err := cmd.Output()
	testenv.Must(t, err)
	return output
}

// tarOf has one file of random letters.
func tarOf(t *testing.T, name string, size int) []byte {
	var packed bytes.Buffer
	content, random := make([]byte, size), rand.New(rand.NewPCG(1, uint64(size)))
	for i := range content {
		content[i] = 'a' + byte(random.IntN(26))
	}
	w := tar.NewWriter(&packed)
	testenv.Must(t, w.WriteHeader(&tar.Header{Name: name, Size: int64(size)}))
	_, err := w.Write(content)
	testenv.Must(t, errors.Join(err, w.Close()))
	return packed.Bytes()
}

// read gives what an import would send to its node.
func read(t *testing.T, packed io.Reader) ([]byte, error) {
	plain, err := Open(t.Context(), packed)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(archive.Checked(t.Context(), plain, archive.Limit{}))
}

func wantSame(t *testing.T, what string, packed, plain []byte) {
	t.Helper()
	if got, err := read(t, bytes.NewReader(packed)); err != nil || !bytes.Equal(got, plain) {
		t.Errorf("%s: got %d of %d bytes (%v)", what, len(got), len(plain), err)
	}
	if opened, _ := Open(t.Context(), bytes.NewReader(packed)); WasCompressed(opened) == bytes.Equal(packed, plain) {
		t.Errorf("%s: WasCompressed gives %v", what, WasCompressed(opened))
	}
}

func TestEachCompressionIsRead(t *testing.T) {
	plain := tarOf(t, "file", 2*startBytes)
	for _, command := range append([]string{"cat", "xz -0 -T2 --block-size=100k", "zstd --long"}, compressors...) {
		wantSame(t, command, pipe(t, plain, command), plain)
	}
}

// bsdtar fills its last block with zeros, and may need fewer than a decoder reads of a member's header.
func TestAFewZerosOfPaddingArePassedOver(t *testing.T) {
	for _, command := range []string{"gzip", "zstd", "bzip2"} {
		empty, tried := pipe(t, nil, command), map[int]bool{}
		for size := 0; len(tried) < 4; size++ {
			plain := tarOf(t, "file", size)
			packed := pipe(t, plain, command)
			for range 512 { // empty members bring it near a block's end
				if zeros := 512 - len(packed)%512; zeros <= 4 && !tried[zeros] {
					wantSame(t, fmt.Sprint(command, " and ", zeros), slices.Concat(packed, make([]byte, zeros)), plain)
					tried[zeros] = true
				}
				packed = append(packed, empty...)
			}
		}
	}
}

func TestAPlainArchiveIsNotMistakenForWhatItsFirstNameLooksLike(t *testing.T) {
	for _, name := range []string{"XGBoost/model", "HK", "BZh9", "LZIP", "PK\x03\x04", "Rar!\x1a\x07"} {
		wantSame(t, name, tarOf(t, name, 10), tarOf(t, name, 10))
	}
}

func TestWhatCannotBeReadIsNamed(t *testing.T) {
	plain := tarOf(t, "file", 3000)
	for _, c := range []struct {
		phrase string
		packed []byte
	}{
		{"empty", nil},
		{"empty", pipe(t, nil, "xz -0")},
		{"not a tar archive", bytes.Repeat([]byte("text\n"), 500)},
		{"not a tar archive", pipe(t, bytes.Repeat([]byte("INSERT INTO t;\n"), 500), "zstd")},
		{"a .zip file", pipe(t, plain, "zip -q")},
		{"more data follows", pipe(t, slices.Concat(plain, plain), "bzip2")},
		{"damaged", append(pipe(t, plain, "gzip"), "and what a terminal printed after it"...)},
		{"xz -dc", pipe(t, plain, "xz --lzma2=dict=96MiB,mf=hc3")},
		{"zstd -dc --long=31", pipe(t, plain, "zstd --long=30")},
	} {
		if _, err := read(t, bytes.NewReader(c.packed)); !strings.Contains(fmt.Sprint(err), c.phrase) {
			t.Errorf("got %v, want %q", err, c.phrase)
		}
	}
}

func TestAFailureToReadIsNotCalledDamage(t *testing.T) {
	for _, command := range compressors[:4] {
		packed := pipe(t, tarOf(t, "file", 2*startBytes), command)
		_, err := read(t, io.MultiReader(bytes.NewReader(packed[:startBytes+1]), iotest.ErrReader(io.ErrClosedPipe)))
		if !errors.Is(err, io.ErrClosedPipe) || strings.Contains(err.Error(), "damaged") {
			t.Errorf("%s: %v", command, err)
		}
	}
}

func TestAnArchiveInMembersIsReadExactlyOrRefused(t *testing.T) {
	rapid.Check(t, func(r *rapid.T) {
		plain := tarOf(t, "file", rapid.IntRange(0, 5000).Draw(r, "size"))
		command := rapid.SampledFrom(compressors).Draw(r, "compressor")
		split := rapid.IntRange(1, len(plain)-1).Draw(r, "split")
		packed := slices.Concat(pipe(t, plain[:split], command), pipe(t, plain[split:], command))
		padded := slices.Concat(packed, make([]byte, 10240-len(packed)%10240))
		for _, whole := range [][]byte{packed, padded} {
			if got, err := read(t, iotest.HalfReader(bytes.NewReader(whole))); err != nil || !bytes.Equal(got, plain) {
				r.Fatalf("got %d of %d bytes (%v)", len(got), len(plain), err)
			}
		}
		for _, cut := range rapid.SliceOfN(rapid.IntRange(1, len(packed)-1), 3, 3).Draw(r, "cuts") {
			_, err := read(t, bytes.NewReader(packed[:len(packed)-cut]))
			if text := fmt.Sprint(err); !strings.Contains(text, "truncated") && !strings.Contains(text, "damaged") &&
				!strings.Contains(text, "empty") {
				r.Fatalf("without its last %d of %d bytes: %v", cut, len(packed), err)
			}
		}
		padded[rapid.IntRange(0, len(packed)-1).Draw(r, "byte")] ^= 1 << rapid.IntRange(0, 7).Draw(r, "bit")
		if got, err := read(t, bytes.NewReader(padded)); err == nil && !bytes.Equal(got, plain) {
			r.Fatal("a changed bit gave another archive")
		}
	})
}
