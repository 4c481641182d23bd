package s3test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// Restic runs stock restic, with no cache, on the repository sub below c's. It must succeed, and gives its stdout.
func Restic(t testing.TB, c storage.Config, sub string, args ...string) string {
	t.Helper()
	out, err := TryRestic(t, c, sub, args...)
	testenv.Must(t, err)
	return out
}

// TryRestic is Restic for a command that may fail. The error holds all that it printed.
func TryRestic(t testing.TB, c storage.Config, sub string, args ...string) (string, error) {
	t.Helper()
	command := ResticCommand(t, c, sub, args...)
	var stdout, stderr bytes.Buffer
	command.Stdout, command.Stderr = &stdout, &stderr
	if err := command.Run(); err != nil {
		return stdout.String(), fmt.Errorf("restic %s: %w\n%s%s", strings.Join(args, " "), err, &stdout, &stderr)
	}
	return stdout.String(), nil
}

// ResticCommand is the command that Restic runs, for a test that measures it or gives it a directory.
func ResticCommand(t testing.TB, c storage.Config, sub string, args ...string) *exec.Cmd {
	t.Helper()
	restic, err := program("restic")
	must(t, err)
	if strings.HasPrefix(c.Repository, "s3:") && (c.AccessKey == "" || c.SecretKey == "") {
		must(t, errors.New("give restic keys: without them it asks the cloud's metadata service"))
	}
	if sub != "" {
		c.Repository = strings.TrimSuffix(c.Repository, "/") + "/" + sub
	}
	command := exec.Command(restic, append([]string{"--no-cache"}, args...)...)
	command.Env = []string{"PATH=" + os.Getenv("PATH"), "TMPDIR=" + os.TempDir()}
	for name, value := range variables(c) {
		command.Env = append(command.Env, name+"="+value)
	}
	if c.CA != "" {
		file := filepath.Join(t.TempDir(), "ca.crt")
		testenv.Write(t, file, c.CA)
		command.Env = append(command.Env, "RESTIC_CACERT="+file)
	}
	return command
}
