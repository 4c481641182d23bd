package image

import (
	"encoding/binary"
	"fmt"
	"os"
	"testing"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// formatted runs mkfs as Make does, and gives the image's first block.
func formatted(t *testing.T, f format) []byte {
	t.Helper()
	testenv.NeedProgram(t, "mkfs."+f.name)
	file, err := os.Create(t.TempDir() + "/image")
	testenv.Must(t, err)
	defer file.Close()
	testenv.Must(t, file.Truncate(xfs.limits.MinSize+xfs.limits.Overhead))
	testenv.Must(t, f.make(t.Context(), file))
	block := make([]byte, blockBytes)
	_, err = file.ReadAt(block, 0)
	testenv.Must(t, err)
	return block
}

// If this fails with a new mkfs, that has turned on a feature which format.go must turn off.
func TestImagesHaveExactlyThePinnedFeatures(t *testing.T) {
	config := t.TempDir() + "/mke2fs.conf"
	testenv.Write(t, config, "[defaults]\nbase_features = inline_data\ndefault_features = ea_inode\n"+
		"[fs_types]\next4 = {\nfeatures = has_journal,extent,metadata_csum,metadata_csum_seed,orphan_file\n}\n")
	t.Setenv("MKE2FS_CONFIG", config)
	for _, c := range []struct {
		format format
		order  binary.ByteOrder
		offset int
		want   string
	}{
		{ext4, binary.LittleEndian, 1024 + 0x5c, "[3c 2c2 46b]"}, // compat, incompat, ro_compat
		{xfs, binary.BigEndian, 208, "[0 5 b]"},                  // compat, ro_compat, incompat
	} {
		var words [3]uint32
		_, err := binary.Decode(formatted(t, c.format)[c.offset:], c.order, &words)
		if got := fmt.Sprintf("%x", words); err != nil || got != c.want {
			t.Errorf("%s has the features %s, want %s: %v", c.format.name, got, c.want, err)
		}
	}
}

func TestTheFeatureThatAKernelLacksIsNamed(t *testing.T) {
	pinned := formatted(t, xfs)
	later := append([]byte(nil), pinned...)
	later[xfsIncompat] |= 0x20
	damaged := append([]byte("junk"), later[4:]...)
	for _, c := range []struct {
		release string
		block   []byte
		want    string
	}{
		{"5.9.16", pinned, "bigtime"}, {"5.10.0-32-amd64", pinned, ""},
		{"5.9.16", later, "nrext64"}, {"5.15.0-rc1", later, "nrext64"}, {"6.1.0", later, ""}, {"5.10.0", damaged, ""},
	} {
		got := ""
		if f := featureAfter(c.release, &xfs, c.block); f != nil {
			got = f.name
		}
		if got != c.want {
			t.Errorf("%s lacks %q, want %q", c.release, got, c.want)
		}
	}
}
