package s3test

import (
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/restic/storage"
	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

func TestAServerNeedsKeysAndKeepsItsFilesOverARestart(t *testing.T) {
	began := time.Now()
	s := StartWith(t, Options{Address: "127.0.0.2", Prefix: []string{"env"}})
	t.Log("started in", time.Since(began))
	data := map[string][]byte{}
	for key, value := range s.Secret("a/b") {
		data[key] = []byte(value)
	}
	config, err := storage.ParseSecret(data)
	testenv.Must(t, err)
	store, err := storage.Open(t.Context(), config, "/")
	testenv.Must(t, err)
	content := strings.Repeat("content", 1000)
	testenv.Must(t, store.Put(t.Context(), "file", []byte(content)))

	began = time.Now()
	s.Restart()
	t.Log("restarted in", time.Since(began))
	if got, err := store.Get(t.Context(), "file", 1<<20); err != nil || string(got) != content {
		t.Errorf("after a restart it has %d bytes: %v", len(got), err)
	}
	response, err := http.Get("http://" + s.Address + "/" + Bucket + "/a/b/file")
	testenv.Must(t, err)
	defer response.Body.Close()
	if body, _ := io.ReadAll(response.Body); response.StatusCode != http.StatusForbidden {
		t.Errorf("with no keys: %s: %.100s", response.Status, body)
	}
}
