// Package resize is the cluster's part in growing a volume: asking its node first, and waking its kubelet after.
package resize

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Path is where a node plugin's HTTP endpoint says whether a volume can grow, and takes the room for that.
const Path = "/growth"

const (
	askTimeout     = 5 * time.Second // the resizer waits 10 s for the whole call
	maxAnswerBytes = 64 << 10
)

// answer always comes with status 200, so that no other server's error can pass for a refusal.
type answer struct {
	Fits   bool        `json:"fits"`
	Kind   volume.Kind `json:"kind,omitempty"`
	Reason string      `json:"reason,omitempty"`
}

// Handler answers GET Path?volume=ID&bytes=N from check. Anyone may ask: see Reserver.
func Handler(check func(volume.ID, int64) error) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		size, err := strconv.ParseInt(r.URL.Query().Get("bytes"), 10, 64)
		if err != nil || size < 0 {
			http.Error(w, "use "+Path+"?volume=ID&bytes=NEW_SIZE", http.StatusBadRequest)
			return
		}
		reply := answer{Fits: true}
		if err := check(volume.ID(r.URL.Query().Get("volume")), size); err != nil {
			reply = answer{Kind: kindOf(err), Reason: err.Error()}
		}
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(reply) // the caller has gone
	})
}

// kindOf sorts failures by what the resizer should do: give up on this size, give up on the volume, or ask again.
func kindOf(err error) volume.Kind {
	switch {
	case errors.Is(err, volume.ErrOffline):
		return volume.ErrOffline
	case errors.Is(err, volume.ErrNoSpace), errors.Is(err, volume.ErrRefused), errors.Is(err, volume.ErrOutOfRange):
		return volume.ErrOutOfRange
	case errors.Is(err, volume.ErrNotFound):
		return volume.ErrNotFound
	default:
		return volume.ErrOffline
	}
}

// direct goes through no proxy, and keeps no connection to a pod that may be replaced.
var direct = &http.Client{
	Transport:     &http.Transport{DisableKeepAlives: true},
	CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	Timeout:       askTimeout,
}

func ask(ctx context.Context, address string, id volume.ID, size int64) (reply answer, err error) {
	query := url.Values{"volume": {string(id)}, "bytes": {strconv.FormatInt(size, 10)}}
	target := url.URL{Scheme: "http", Host: address, Path: Path, RawQuery: query.Encode()}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, target.String(), nil)
	if err != nil {
		return reply, err
	}
	response, err := direct.Do(request)
	if failure, ok := errors.AsType[*url.Error](err); ok {
		return reply, fmt.Errorf("%w: check that no NetworkPolicy keeps the controller from %s", failure.Err, address)
	} else if err != nil {
		return reply, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return reply, fmt.Errorf("%s answered %s", address, response.Status)
	}
	if err := json.NewDecoder(io.LimitReader(response.Body, maxAnswerBytes)).Decode(&reply); err != nil ||
		(!reply.Fits && reply.Kind == "") {
		return reply, fmt.Errorf("%s did not answer as the driver does", address)
	}
	return reply, nil
}
