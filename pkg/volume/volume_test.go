package volume

import (
	"errors"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestMain(m *testing.M) {
	testenv.SeedProperties(1000)
	m.Run()
}

func TestEveryAcceptedNameGivesASafeIDAndDirectory(t *testing.T) {
	disk := NewDiskID()
	rapid.Check(t, func(t *rapid.T) {
		name := rapid.OneOf(rapid.String(), rapid.StringMatching(`[a-z./~ -]{1,140}`),
			rapid.StringMatching(`[a-z]{90,130}`)).Draw(t, "name")
		if CheckName(name) != nil {
			return
		}
		id := NewID(disk, name)
		if !id.Valid() || id.Disk() != disk || id.Key() != Key(name) {
			t.Fatalf("id %q does not give back its parts", id)
		}
		claim := Claim{
			Namespace: strings.Repeat("n", 63), Name: strings.Repeat("é", rapid.IntRange(1, 253).Draw(t, "length")),
		}
		v := Volume{Path: DirectoryName(name, claim)}
		if err := v.CheckPath(); err != nil || strings.Contains(v.Path, "/") ||
			!strings.HasPrefix(v.Path, Key(name)+"_") {
			t.Fatalf("directory %q: %v", v.Path, err)
		}
		if Key(name) == Key(name+"x") {
			t.Fatalf("two names share key %q", Key(name))
		}
	})
}

func TestHostileNamesAreRefused(t *testing.T) {
	for _, name := range []string{
		"", ".", "..", "../x", "a/b", "/etc", ".localpath", "a\x00b", "a\nb", "\x1b[2J", "\xff",
		strings.Repeat("a", 129),
	} {
		if err := CheckName(name); !errors.Is(err, ErrInvalid) {
			t.Errorf("CheckName(%q) = %v", name, err)
		}
	}
}

func TestPathsStayInsideTheDisk(t *testing.T) {
	for _, path := range []string{"", ".", "..", "/a", "a/", "a//b", "a/../b", ".localpath", ".localpath/volumes",
		".LocalPath/x", "a/.localpath", "a\nb",
		strings.Repeat("a", 256), strings.Repeat("a/", 16) + "a"} {
		if (&Volume{Path: path}).CheckPath() == nil {
			t.Errorf("path %q is allowed", path)
		}
	}
}

func TestTopologyValuesAreLabelValuesAndDistinct(t *testing.T) {
	if name := strings.Repeat("a", 63); TopologyValue(name) != name {
		t.Errorf("a name that fits was changed to %q", TopologyValue(name))
	}
	rapid.Check(t, func(t *rapid.T) {
		name := rapid.StringMatching(`[a-z0-9][a-z0-9.-]{0,250}[a-z0-9]`).Draw(t, "name")
		value := TopologyValue(name)
		if len(value) > 63 || !labelValue.MatchString(value) || value == TopologyValue(name+"x") {
			t.Fatalf("value %q", value)
		}
	})
}

func TestParseClass(t *testing.T) {
	class, err := ParseClass(map[string]string{
		"mode": "2770", "uid": "999", "gid": " 0 ", "nodePath": "/srv/a/",
		claimNameKey: "data", claimNamespaceKey: "shop", "csi.storage.k8s.io/pv/name": "pvc-1",
	})
	if err != nil {
		t.Fatal(err)
	}
	if class.Root.Mode != 0o2770 || *class.Root.UID != 999 || *class.Root.GID != 0 || class.NodePath != "/srv/a" ||
		class.Claim.String() != "shop/data" || len(class.Parameters) != 4 {
		t.Errorf("got %+v", class)
	}
}

func TestBadParametersAreNamedWithTheirFix(t *testing.T) {
	for _, c := range []struct{ name, value, want string }{
		{"mdoe", "0770", "gid, "},
		{"mode", "0999", "octal"},
		{"mode", "17777", "octal"},
		{"mode", "", "octal"},
		{"uid", "-1", "a number from 0"},
		{"gid", "postgres", "a number from 0"},
		{"nodePath", "srv", "absolute"},
		{"sizeLimit", "firm", "soft or hard"},
		{"backend", "lvm", "quota or image"},
		{"backend", "image", "sizeLimit: hard"},
		{"fstype", "ntfs", "ext4 or xfs"},
		{"userPattern", "x", "use uid"},
		{"archiveOnDelete", "yes", `"true" or "false"`},
	} {
		_, err := ParseClass(map[string]string{c.name: c.value})
		if !errors.Is(err, ErrInvalid) || !strings.Contains(err.Error(), c.name) ||
			!strings.Contains(err.Error(), c.want) {
			t.Errorf("%s=%q: %v", c.name, c.value, err)
		}
	}
}

func TestParseMountFlags(t *testing.T) {
	flags, err := ParseMountFlags([]string{"ro, nosuid", "noatime", "rw", "relatime", ""})
	if err != nil || flags != NoSuid|RelAtime {
		t.Errorf("got %b, %v", flags, err)
	}
	if _, err := ParseMountFlags([]string{"remount"}); !errors.Is(err, ErrInvalid) {
		t.Errorf("remount: %v", err)
	}
}

func TestFormatBytes(t *testing.T) {
	for bytes, want := range map[int64]string{0: "0", 1000: "1000", 1536: "1.5Ki", 10 << 30: "10Gi"} {
		if got := FormatBytes(bytes); got != want {
			t.Errorf("FormatBytes(%d) = %q, want %q", bytes, got, want)
		}
	}
}
