package admin

import (
	"context"
	"encoding/json"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/noderpc"
	"github.com/localpath-csi/localpath-csi/pkg/node/history"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const progressEvery = 250 * time.Millisecond

var errNoCluster = volume.ErrRefused.Errorf("backups and scheduled snapshots need a driver that runs in a cluster")

func (s server) listPoints(ctx context.Context, query nodeapi.PointsQuery) ([]nodeapi.Points, error) {
	if s.history == nil {
		return nil, errNoCluster
	}
	return s.history.List(ctx, query)
}

func (s server) runTask(_ context.Context, task nodeapi.Task) (noderpc.StreamFunc[nodeapi.TaskResult], error) {
	if s.history == nil {
		return nil, errNoCluster
	}
	return func(ctx context.Context, conn io.ReadWriteCloser) (nodeapi.TaskResult, error) {
		// The work never waits for a caller that has stopped reading.
		var latest atomic.Pointer[nodeapi.Progress]
		latest.Store(&nodeapi.Progress{Stage: nodeapi.Starting})
		var reporting sync.WaitGroup
		defer reporting.Wait()
		done := make(chan struct{})
		defer close(done)
		reporting.Go(func() {
			for lines := json.NewEncoder(conn); lines.Encode(latest.Load()) == nil; {
				select {
				case <-done:
					return
				case <-time.After(progressEvery):
				}
			}
		})
		return s.doTask(ctx, task, func(p nodeapi.Progress) { latest.Store(&p) })
	}, nil
}

func (s server) doTask(
	ctx context.Context, task nodeapi.Task, progress history.Progress,
) (result nodeapi.TaskResult, _ error) {
	switch {
	case task.Capture != nil:
		return s.history.Capture(ctx, *task.Capture, progress)
	case task.Verify != nil:
		return s.history.Verify(ctx, *task.Verify, progress)
	case task.Replace != nil:
		old, err := s.history.Replace(ctx, *task.Replace, progress)
		for _, v := range old {
			result.Trashed = append(result.Trashed, describeTrashed(v))
		}
		return result, err
	case task.Create != nil:
		request, err := importRequest(task.Create.Import)
		if err != nil {
			return result, err
		}
		v, err := s.history.Create(ctx, request, *task.Create, progress)
		if err != nil {
			return result, err
		}
		result.Volume = describeVolume(v)
		return result, s.keepUnlessProvisional(task.Create.Import, v.ID)
	case task.DeleteSnapshots != "":
		return result, s.history.DeleteSnapshots(ctx, task.DeleteSnapshots)
	}
	return result, volume.ErrInvalid.Errorf("this driver does not know the task: run the same release as the plugin")
}

// RunTask has the running driver do a task, and calls progress meanwhile.
func RunTask(
	ctx context.Context, stateDir string, task nodeapi.Task, progress func(nodeapi.Progress),
) (nodeapi.TaskResult, error) {
	conn, err := noderpc.RunTask.Open(ctx, Target(stateDir), task)
	if err != nil {
		return nodeapi.TaskResult{}, err
	}
	defer conn.Close()
	for lines := json.NewDecoder(conn); ; {
		var p nodeapi.Progress
		if lines.Decode(&p) != nil {
			return conn.Result()
		}
		progress(p)
	}
}
