package config

import (
	"slices"
	"strings"
	"testing"
)

func TestAClassHasAShareOrDisks(t *testing.T) {
	c, _, err := Parse([]byte(`{"sharedFilesystemPath": "/mnt/nfs/", "nodePathMap": [], "storageClassConfigs": {
		"fast": {"nodePathMap": [{"node": "a", "paths": ["/mnt/nfs-cache"]}]},
		"ceph": {"sharedFileSystemPath": "/mnt/ceph"}, "again": {"sharedFileSystemPath": "/mnt/ceph"}}}`))
	if err != nil {
		t.Fatal(err)
	}
	for class, want := range map[string]string{"": "/mnt/nfs", "other": "/mnt/nfs", "fast": "", "ceph": "/mnt/ceph"} {
		if got := c.ClassShare(class); got != want {
			t.Errorf("class %q has share %q, want %q", class, got, want)
		}
	}
	if got := c.Shares(); !slices.Equal(got, []string{"/mnt/ceph", "/mnt/nfs"}) {
		t.Errorf("the shares are %q", got)
	}
	if got := c.Paths("a"); !slices.Equal(got, []string{"/mnt/nfs-cache"}) {
		t.Errorf("the disks are %q", got)
	}
}

func TestBadSharesAreRefused(t *testing.T) {
	const disks = `"nodePathMap": [{"node": "a", "paths": ["/mnt/a"]}]`
	beside := func(top, share string) string {
		return `{` + top + `, "storageClassConfigs": {"c": {"sharedFileSystemPath": "` + share + `"}}}`
	}
	for text, want := range map[string]string{
		`{"sharedFileSystemPath": "nfs"}`:                  "absolute",
		`{"sharedFileSystemPath": "/"}`:                    "absolute",
		`{"sharedFileSystemPath": "/nfs", ` + disks + `}`:  "both given",
		beside(disks, "/mnt/a"):                            "overlaps",
		beside(disks, "/mnt/a/nfs"):                        "overlaps",
		beside(disks, "/mnt"):                              "overlaps",
		beside(`"sharedFileSystemPath": "/nfs"`, "/nfs/b"): "overlaps",
	} {
		if _, _, err := Parse([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", text, err, want)
		}
	}
}
