package plugin

import (
	"compress/gzip"
	"errors"
	"io"
	"os"
	"testing"
)

func TestAnOutputFileIsReplacedOnlyByAWholeOne(t *testing.T) {
	dir, broken := t.TempDir(), errors.New("broken")
	write := func(text string, outcome error) error {
		return new(app).writeOutput(dir+"/data.tgz", func(w io.Writer) error {
			_, err := io.WriteString(w, text)
			return errors.Join(err, outcome)
		})
	}
	wantFiles := func(count int) {
		t.Helper()
		if found, err := os.ReadDir(dir); err != nil || len(found) != count {
			t.Fatalf("the folder holds %v (%v), want %d files", found, err, count)
		}
	}
	if err := write("half", broken); !errors.Is(err, broken) {
		t.Fatal(err)
	}
	wantFiles(0)
	if err := write("whole", nil); err != nil {
		t.Fatal(err)
	}
	if err := write("half", broken); !errors.Is(err, broken) {
		t.Fatal(err)
	}
	wantFiles(1)
	file, err := os.Open(dir + "/data.tgz")
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	unpacked, err := gzip.NewReader(file)
	if err != nil {
		t.Fatal(err)
	}
	if text, err := io.ReadAll(unpacked); err != nil || string(text) != "whole" {
		t.Errorf("the file holds %q (%v)", text, err)
	}
}

func TestSizesOfAnImport(t *testing.T) {
	for text, want := range map[string]int64{
		"": 0, "1.5Gi": 3 << 29, "1M": 1e6, "0": -1, "-1Gi": -1, "10GB": -1, "100m": -1, "1e30": -1,
	} {
		if got, err := parseSize(text); (err != nil) != (want < 0) || err == nil && got != want {
			t.Errorf("%q gives %d (%v), want %d", text, got, err, want)
		}
	}
}
