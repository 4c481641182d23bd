package backup

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
)

const (
	maxSilence = time.Minute     // a node reports four times a second
	exitGrace  = 5 * time.Second // for the subcommand to end once it has given its result
)

// RunTask has a node do a task, and passes on its progress. An error from report cancels the task.
func RunTask(
	ctx context.Context, streamer Streamer, node string, task nodeapi.Task, report func(nodeapi.Progress) error,
) (nodeapi.TaskResult, error) {
	request, err := json.Marshal(task)
	if err != nil {
		return nodeapi.TaskResult{}, err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	lifeline, endInput := io.Pipe() // the node cancels the task when its input ends
	defer endInput.Close()
	received, sent := io.Pipe()
	defer received.Close()
	go func() {
		input := io.MultiReader(bytes.NewReader(append(request, '\n')), lifeline)
		_, err := streamer.Stream(ctx, node, input, sent, "task")
		sent.CloseWithError(err)
	}()
	watchdog := time.AfterFunc(maxSilence, func() { cancel(errors.New("it has stopped answering")) })
	defer watchdog.Stop()
	for lines := json.NewDecoder(received); ; watchdog.Reset(maxSilence) {
		var line nodeapi.TaskLine
		if err := lines.Decode(&line); errors.Is(err, io.EOF) {
			return nodeapi.TaskResult{}, onNode(node, errors.New("it gave no result"))
		} else if err != nil {
			return nodeapi.TaskResult{}, onNode(node, err)
		}
		watchdog.Stop()
		if line.Result != nil { // the work is done, whatever becomes of the connection
			_ = endInput.Close()
			watchdog.Reset(exitGrace)
			_, _ = io.Copy(io.Discard, received)
			return *line.Result, nil
		}
		if line.Progress != nil {
			if err := report(*line.Progress); err != nil {
				return nodeapi.TaskResult{}, err
			}
		}
	}
}
