package main

import (
	"maps"
	"slices"
	"strings"
)

var backends = map[string]string{"soft": "dir", "quota": "quota", "image": "image", "shared": "shared"}

type volume struct {
	name, class, backend string
	block                bool
}

func (v volume) wantedBackend() string {
	if v.block {
		return "image"
	}
	return backends[v.class]
}

// readVolumes returns the PVs that a lab had from the suite's copies of our classes.
func readVolumes(folder, lab string) ([]volume, error) {
	classOf := map[string]string{}
	err := readLines(folder, lab+".storageclasses", 2, func(f []string) { classOf[f[0]] = f[1] })
	if err != nil {
		return nil, err
	}
	volumes := map[string]volume{}
	err = readLines(folder, lab+".persistentvolumes", 4, func(f []string) {
		if class := classOf[f[1]]; class != "" {
			volumes[f[0]] = volume{name: f[0], class: class, block: f[2] == "Block", backend: f[3]}
		}
	})
	return slices.Collect(maps.Values(volumes)), err
}

func readLines(folder, file string, fields int, read func([]string)) error {
	return readFiles(folder, file, func(text []byte) error {
		for line := range strings.SplitSeq(string(text), "\n") {
			if f := strings.Split(line, " "); len(f) == fields {
				read(f)
			}
		}
		return nil
	})
}
