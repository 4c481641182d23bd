package admin

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"k8s.io/klog/v2"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/archive"
	"github.com/localpath-csi/localpath-csi/pkg/engine"
	"github.com/localpath-csi/localpath-csi/pkg/tree"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const (
	// An export's answer is the archive, and then one of the two trailers, in URL encoding.
	exportPath     = "/export"
	resultTrailer  = "Result"
	failureTrailer = "Failure"
	// An import's request is JSON, and then the archive.
	importPath = "/import"

	maxFailureBytes = 1200 // net/http reads 4 KiB of trailers
	// A caller that has stopped reading holds a cancelled export's volume for this long.
	writeGrace = 5 * time.Second
)

func serveExport(e *engine.Engine) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		id, err := io.ReadAll(r.Body)
		if err != nil {
			return
		}
		w.Header().Set("Trailer", resultTrailer+", "+failureTrailer)
		w.WriteHeader(http.StatusOK)
		var result nodeapi.Exported
		err = e.Read(r.Context(), volume.ID(id), func(ctx context.Context, v engine.Volume, from tree.Place) error {
			defer context.AfterFunc(ctx, func() {
				_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(writeGrace))
			})()
			out := &countingWriter{ctx: ctx, to: w}
			leftOut, err := tree.WriteTar(ctx, out, from, archive.Label{Size: v.Size, Hard: v.Hard(), Block: v.Block})
			result = nodeapi.Exported{Bytes: out.bytes, LeftOut: nodeapi.LeftOut(leftOut)}
			return err
		})
		if err != nil {
			klog.InfoS("Export failed", "volume", string(id), "err", err)
			message := err.Error()
			w.Header().Set(failureTrailer, url.QueryEscape(message[:min(len(message), maxFailureBytes)]))
			return
		}
		klog.InfoS("Exported volume", "volume", string(id), "bytes", result.Bytes)
		text, _ := json.Marshal(result) // numbers cannot fail
		w.Header().Set(resultTrailer, url.QueryEscape(string(text)))
	}
}

// countingWriter also stops a long file when ctx ends.
type countingWriter struct {
	ctx   context.Context
	to    io.Writer
	bytes int64
}

func (c *countingWriter) Write(p []byte) (int, error) {
	if err := c.ctx.Err(); err != nil {
		return 0, err
	}
	n, err := c.to.Write(p)
	c.bytes += int64(n)
	return n, err
}

// Export writes one instant of a volume as an archive, which has an end only if there is no error.
func Export(ctx context.Context, stateDir string, id volume.ID, to io.Writer) (result nodeapi.Exported, err error) {
	response, err := post(ctx, stateDir, exportPath, strings.NewReader(string(id)))
	if err != nil {
		return result, err
	}
	defer response.Body.Close()
	trailer := func(name string) string {
		text, _ := url.QueryUnescape(response.Trailer.Get(name)) // empty if it is damaged
		return text
	}
	err = archive.Relay(to, response.Body, func(int64) error {
		if _, err := io.Copy(io.Discard, response.Body); err != nil ||
			json.Unmarshal([]byte(trailer(resultTrailer)), &result) != nil {
			return archive.ErrBrokeOff
		}
		return nil
	})
	if failure := trailer(failureTrailer); failure != "" {
		return result, errors.New(failure)
	}
	if errors.Is(err, archive.ErrBrokeOff) {
		err = errors.New("the driver stopped before the archive's end: try again")
	}
	return result, err
}

func serveImport(e *engine.Engine) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		control := http.NewResponseController(w)
		_ = control.EnableFullDuplex() // which HTTP/1 has
		status := http.StatusOK
		imported, err := importVolume(r.Context(), e, r.Body, control)
		answer, _ := json.Marshal(imported) // plain values cannot fail
		if err != nil {
			klog.InfoS("Import failed", "err", err)
			status, answer = http.StatusConflict, []byte(err.Error())
		}
		w.Header().Set("Content-Length", strconv.Itoa(len(answer)))
		w.WriteHeader(status)
		_, _ = w.Write(answer) // the caller has gone
		_ = control.Flush()
		// Were we to hang up on a caller who is still sending, it might see that in place of the answer.
		_, _ = io.Copy(io.Discard, r.Body)
	}
}

func importVolume(
	ctx context.Context, e *engine.Engine, body io.Reader, control *http.ResponseController,
) (imported nodeapi.Imported, err error) {
	var asked nodeapi.Import
	head := json.NewDecoder(body)
	if err := head.Decode(&asked); err != nil {
		return imported, err
	}
	class, err := volume.ParseClass(asked.Parameters)
	if err == nil {
		class, err = class.WithAccess(asked.Block, "")
	}
	if err := errors.Join(err, asked.Claim.Check()); err != nil {
		return imported, err
	}
	class.Claim = asked.Claim
	request := engine.Request{
		Name: asked.Name, Size: engine.SizeRange{Required: asked.Size}, Class: class,
		Unclaimed: &volume.ClaimDetails{
			UID: strings.TrimPrefix(asked.Name, "pvc-"), Class: asked.Class, ClassAnnotations: asked.ClassAnnotations,
		},
	}
	v, err := e.Fill(ctx, request, func(ctx context.Context, to tree.Place, reserve func(int64, bool) error) error {
		defer context.AfterFunc(ctx, func() { _ = control.SetReadDeadline(time.Now()) })()
		leftOut, err := tree.ReadTar(ctx, io.MultiReader(head.Buffered(), body), to, reserve)
		imported.LeftOut = nodeapi.LeftOut(leftOut)
		return err
	})
	if err != nil {
		return imported, err
	}
	if imported.Volume = describeVolume(v); !asked.Provisional {
		err = e.Confirm(v.ID)
	}
	return imported, err
}

// Import makes a volume of an archive.
func Import(
	ctx context.Context, stateDir string, request nodeapi.Import, content io.Reader,
) (imported nodeapi.Imported, err error) {
	head, err := json.Marshal(request)
	if err != nil {
		return imported, err
	}
	response, err := post(ctx, stateDir, importPath, io.MultiReader(bytes.NewReader(head), content))
	if err != nil {
		return imported, err
	}
	defer response.Body.Close()
	err = json.NewDecoder(response.Body).Decode(&imported)
	return imported, err
}
