package backendtest

import (
	"cmp"
	"os"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func opensContent(t *testing.T, s Subject) {
	v := s.New(t)
	withFile := func(use func(*os.File) error) {
		testenv.Must(t, s.Backend.Open(v.Data, func(place tree.Place) error {
			file, err := place.Dir.Open(cmp.Or(place.Name, "file"), os.O_RDWR|os.O_CREATE)
			if err != nil {
				return err
			}
			defer file.Close()
			return use(file)
		}))
	}
	withFile(func(file *os.File) error { _, err := file.WriteString("ours"); return err })
	target := v.Mount(0)
	v.wantText(target, "ours")
	testenv.Must(t, v.write(target, "pods"))
	testenv.Must(t, s.Backend.Flush(v.Data))
	found := make([]byte, 4)
	if withFile(func(file *os.File) error { _, err := file.Read(found); return err }); string(found) != "pods" {
		t.Errorf("read %q while it is mounted", found)
	}
}
