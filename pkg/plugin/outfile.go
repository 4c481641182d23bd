package plugin

import (
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
)

// writeOutput gives write the standard output for "-", and otherwise a file, which gets its name only if write
// succeeds.
func (a *app) writeOutput(name string, write func(io.Writer) error) error {
	if name == "-" {
		return write(a.out)
	}
	if strings.HasSuffix(name, ".gz") || strings.HasSuffix(name, ".tgz") {
		write = gzipped(write)
	}
	if found, err := os.Stat(name); err == nil && !found.Mode().IsRegular() {
		return writeDevice(name, write)
	}
	if target, err := filepath.EvalSymlinks(name); err == nil {
		name = target
	}
	draft, err := os.CreateTemp(filepath.Dir(name), ".localpath-export-*.partial")
	if err != nil {
		return fmt.Errorf("cannot write in %s: %w", filepath.Dir(name), errors.Unwrap(err))
	}
	if err = write(draft); err == nil {
		err = draft.Sync()
	}
	if err = errors.Join(err, draft.Close()); err == nil {
		err = os.Rename(draft.Name(), name)
	}
	if err != nil {
		return errors.Join(err, os.Remove(draft.Name()))
	}
	return syncFolder(filepath.Dir(name))
}

func gzipped(write func(io.Writer) error) func(io.Writer) error {
	return func(to io.Writer) error {
		packed, _ := gzip.NewWriterLevel(to, gzip.BestSpeed) // the level is valid
		if err := write(packed); err != nil {
			return err
		}
		return packed.Close()
	}
}

// writeDevice serves a FIFO or a device, which must not be replaced.
func writeDevice(name string, write func(io.Writer) error) error {
	device, err := os.OpenFile(name, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	if isTerminal(device) {
		return errors.Join(fmt.Errorf("%s is a terminal: name a file", name), device.Close())
	}
	return errors.Join(write(device), device.Close())
}

func syncFolder(name string) error {
	if runtime.GOOS == "windows" { // which has no such call
		return nil
	}
	folder, err := os.Open(name)
	if err != nil {
		return err
	}
	return errors.Join(folder.Sync(), folder.Close())
}
