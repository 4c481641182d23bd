package backup

import (
	"context"
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/nodeexec"
)

const progressLine, resultLine = `{"progress":{"stage":"reading"}}` + "\n", `{"result":{"paused":1}}` + "\n"

func ignoreProgress(nodeapi.Progress) error { return nil }

func TestOnlyAResultMakesATaskASuccess(t *testing.T) {
	for _, c := range []struct {
		output string
		err    error
		want   string
	}{
		{progressLine + resultLine, nil, "<nil>"},
		{resultLine, io.ErrUnexpectedEOF, "<nil>"},
		{progressLine, nil, "no result"},
		{progressLine, io.EOF, "no result"},
		{resultLine[:12], nil, "connection"},
		{progressLine, &nodeexec.RefusalError{Message: "wrong password"}, "node n: wrong password"},
	} {
		_, err := RunTask(t.Context(), streamFunc(func(stdin io.Reader, stdout io.Writer) ([]byte, error) {
			if fmt.Fprint(stdout, c.output); strings.HasSuffix(c.output, resultLine) {
				_, _ = io.Copy(io.Discard, stdin)
			}
			return nil, c.err
		}), "n", nodeapi.Task{}, ignoreProgress)
		if !strings.Contains(fmt.Sprint(err), c.want) {
			t.Errorf("%q and %v give %v, want %q", c.output, c.err, err, c.want)
		}
	}
}

// fallsSilent reports for an hour, and is then heard of no more.
type fallsSilent struct{}

func (fallsSilent) Stream(ctx context.Context, _ string, _ io.Reader, stdout io.Writer, _ ...string) ([]byte, error) {
	for range 1800 {
		time.Sleep(2 * time.Second)
		fmt.Fprint(stdout, progressLine)
	}
	<-ctx.Done()
	return nil, context.Cause(ctx)
}

func TestATaskMayTakeLongButNotFallSilent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		_, err := RunTask(t.Context(), fallsSilent{}, "n", nodeapi.Task{}, ignoreProgress)
		if !strings.Contains(fmt.Sprint(err), "stopped answering") || time.Since(start) != time.Hour+maxSilence {
			t.Errorf("got %v after %v", err, time.Since(start))
		}
	})
}
