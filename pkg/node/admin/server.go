package admin

import (
	"cmp"
	"context"
	"encoding/json"
	"net/http"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// A Call is one thing that the socket does, with the types of its request and answer.
type Call[Request, Answer any] struct{ path string }

// None is the request or answer of a call that has none.
type None struct{}

// The calls.
var (
	Disks       = Call[None, []nodeapi.Disk]{"/disks"}
	Volumes     = Call[None, nodeapi.Inventory]{"/volumes"}
	Offers      = Call[[]nodeapi.Wish, []nodeapi.Offers]{"/offers"}
	AcceptDisk  = Call[string, None]{"/accept-disk"}
	Trash       = Call[None, []nodeapi.Trashed]{"/trash"}
	Restore     = Call[volume.ID, nodeapi.Volume]{"/restore"}
	Purge       = Call[volume.ID, None]{"/purge"}
	Assign      = Call[nodeapi.Assignment, None]{"/assign"}
	Delete      = Call[volume.ID, None]{"/delete"}
	RemoveStray = Call[string, None]{"/remove-stray"}
	Adopt       = Call[[]nodeapi.Adoption, []nodeapi.Adopted]{"/adopt"}
	Disown      = Call[volume.ID, None]{"/disown"}
	KeepCopy    = Call[volume.ID, None]{"/keep-copy"}
)

// Handler serves every call from an engine.
func Handler(e *engine.Engine) http.Handler {
	mux := http.NewServeMux()
	Disks.serve(mux, func(context.Context, None) ([]nodeapi.Disk, error) { return disks(e), nil })
	Volumes.serve(mux, func(context.Context, None) (nodeapi.Inventory, error) { return inventory(e) })
	Offers.serve(mux, func(_ context.Context, wishes []nodeapi.Wish) ([]nodeapi.Offers, error) {
		return offers(e, wishes), nil
	})
	AcceptDisk.serve(mux, act(e.AcceptDisk))
	Trash.serve(mux, func(context.Context, None) ([]nodeapi.Trashed, error) { return trash(e), nil })
	Restore.serve(mux, func(ctx context.Context, id volume.ID) (nodeapi.Volume, error) {
		restored, err := e.Restore(ctx, id)
		if err != nil {
			return nodeapi.Volume{}, err
		}
		return describeVolume(restored), nil
	})
	Purge.serve(mux, act(e.Purge))
	Assign.serve(mux, act(func(a nodeapi.Assignment) error {
		if a.ID.Valid() { // first, so that success means that a new volume is there to stay
			if err := e.Confirm(a.ID); err != nil {
				return err
			}
		}
		return e.Assign(a.ID, a.Claim)
	}))
	Delete.serve(mux, act(func(id volume.ID) error {
		if !id.Valid() { // to CSI that is a success, but a person has made a slip
			return e.Check(id)
		}
		for _, v := range e.Moving() {
			if v.ID == id && v.State == volume.Fenced {
				return e.Depart(id)
			} else if v.ID == id {
				return e.Discard(id)
			}
		}
		return cmp.Or(e.Delete(id), e.DeleteSnapshot(id)) // each leaves the other kind alone
	}))
	RemoveStray.serve(mux, act(e.RemoveStray))
	Adopt.serve(mux, func(ctx context.Context, adoptions []nodeapi.Adoption) ([]nodeapi.Adopted, error) {
		return adoptAll(ctx, e, adoptions)
	})
	Disown.serve(mux, act(e.Disown))
	KeepCopy.serve(mux, act(func(id volume.ID) error {
		if v, err := e.Get(id); err == nil && v.State == volume.Fenced {
			return e.Unfence(id)
		}
		return e.Activate(id)
	}))
	mux.Handle("POST "+exportPath, serveExport(e))
	mux.Handle("POST "+importPath, serveImport(e))
	return mux
}

// act answers a call that only succeeds or fails.
func act[Request any](do func(Request) error) func(context.Context, Request) (None, error) {
	return func(_ context.Context, request Request) (None, error) { return None{}, do(request) }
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
