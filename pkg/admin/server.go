package admin

import (
	"context"
	"encoding/json"
	"net/http"

	"github.com/localpath-csi/localpath-csi/pkg/admin/api"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
)

// A Call is one thing that the socket does, with the types of its request and answer.
type Call[Request, Answer any] struct{ path string }

// None is the request or answer of a call that has none.
type None struct{}

// The calls.
var (
	Disks      = Call[None, []api.Disk]{"/disks"}
	Volumes    = Call[None, api.Inventory]{"/volumes"}
	AcceptDisk = Call[string, None]{"/accept-disk"}
)

// Handler serves every call from an engine.
func Handler(e *engine.Engine) http.Handler {
	mux := http.NewServeMux()
	Disks.serve(mux, func(context.Context, None) ([]api.Disk, error) { return disks(e), nil })
	Volumes.serve(mux, func(context.Context, None) (api.Inventory, error) { return inventory(e) })
	AcceptDisk.serve(mux, func(_ context.Context, path string) (None, error) { return None{}, e.AcceptDisk(path) })
	return mux
}

func (c Call[Request, Answer]) serve(mux *http.ServeMux, answer func(context.Context, Request) (Answer, error)) {
	mux.HandleFunc("POST "+c.path, func(w http.ResponseWriter, r *http.Request) {
		var request Request
		if err := json.NewDecoder(r.Body).Decode(&request); err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		result, err := answer(r.Context(), request)
		if err != nil {
			http.Error(w, err.Error(), http.StatusConflict)
			return
		}
		_ = json.NewEncoder(w).Encode(result) // the caller has gone
	})
}
