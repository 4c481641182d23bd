package linux

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestMountPointsAreFoundWhateverTheDirectoryIsCalled(t *testing.T) {
	testenv.NeedRoot(t)
	top := newBindRig(t, 0).top
	names := []string{"a", "ab", "a b", " a", "a\tb", "a\nb", `a\040b`, "a#b", "a,b", "ä", "\xff", "c/a"}
	want := map[string][]string{}
	for i, name := range names {
		for j, source := range []string{name, name + "/in side"} {
			source, target := top+"/disk/"+source, fmt.Sprintf("%s/target %d.%d", top, i, j)
			testenv.Must(t, errors.Join(os.MkdirAll(source, 0o755), os.Mkdir(target, 0o755)))
			testenv.Must(t, unix.Mount(source, target, "", unix.MS_BIND, ""))
			want[name] = append(want[name], target)
		}
	}
	for _, name := range append(names, "volume") { // which is mounted nowhere
		dir, err := OpenDir(top+"/disk/"+name, nil)
		testenv.Must(t, err)
		found, err := dir.MountPoints()
		dir.Close()
		if err != nil || !slices.Equal(slices.Sorted(slices.Values(found)), want[name]) {
			t.Errorf("%q is mounted at %q (%v), want %q", name, found, err, want[name])
		}
	}
}
