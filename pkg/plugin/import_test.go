package plugin

import (
	"archive/tar"
	"bytes"
	"os"
	"testing"

	"github.com/klauspost/compress/zstd"
)

func TestAnArchiveThatNoDiskCouldTakeIsRefusedUnread(t *testing.T) {
	var header bytes.Buffer
	if err := tar.NewWriter(&header).WriteHeader(&tar.Header{Name: "zeros", Size: 1 << 50}); err != nil {
		t.Fatal(err)
	}
	name := t.TempDir() + "/bomb"
	if err := os.WriteFile(name, zstd.EncodeTo(nil, header.Bytes()), 0o600); err != nil {
		t.Fatal(err)
	}
	file, err := os.Open(name)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	f, flags := newFixture(t), importFlags{claimFlags: &claimFlags{access: accessModes[0]}}
	f.expect(f.importClaim(t.Context(), shop("new"), file, flags), `"zeros"`, "more than the 1Ti")
}

func TestOnlyAnExportThatKeepsItsSizeMayExceedIt(t *testing.T) {
	for exported, limited := range map[int64]bool{0: true, 2 * mebibyte: true, mebibyte: false, 1: false} {
		if limit := claimLimit(mebibyte, exported, false); (limit.Refusal != nil) != limited {
			t.Errorf("exported with %d bytes, it gets %+v", exported, limit)
		}
	}
}

func TestAPipeWithNoSizeIsNotHeldToTheDefaultOne(t *testing.T) {
	if limit := claimLimit(0, 0, false); limit.Refusal != nil {
		t.Errorf("it gets %+v", limit)
	}
}
