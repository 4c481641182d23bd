package plugin

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/term"
)

// addPlanFlags gives a command that changes things -o, and --dry-run and --yes, which confirm reads.
func (a *app) addPlanFlags(cmd *cobra.Command) {
	a.addOutput(cmd)
	a.addConfirmFlags(cmd)
}

func (a *app) addConfirmFlags(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&a.dryRun, "dry-run", false, "Print what would be done, and change nothing")
	cmd.Flags().BoolVarP(&a.yes, "yes", "y", false, "Go on without asking")
}

// confirm asks whether to carry out a plan that the caller has printed. In a dry run it answers false with no error.
func (a *app) confirm(ctx context.Context, question string) (bool, error) {
	switch {
	case a.dryRun:
		a.note("Dry run: nothing was changed.")
		return false, nil
	case a.yes:
		return true, nil
	case !isTerminal(a.in):
		return false, errors.New("nothing was changed, because there is no terminal on which to ask: " +
			"pass --yes to go on")
	}
	fmt.Fprintf(a.errOut, "%s [y/N] ", plain(question))
	answered := make(chan string, 1)
	go func() {
		line, _ := bufio.NewReader(a.in).ReadString('\n')
		answered <- strings.ToLower(strings.TrimSpace(line))
	}()
	select {
	case <-ctx.Done():
		a.note("")
		return false, ctx.Err()
	case answer := <-answered:
		if answer != "y" && answer != "yes" {
			return false, errors.New("nothing was changed")
		}
		return true, nil
	}
}

// carryOut applies a plan once that is confirmed. In a dry run it does nothing.
func (a *app) carryOut(ctx context.Context, question, doing string, apply func(context.Context) error) error {
	if goOn, err := a.confirm(ctx, question); !goOn {
		return err
	}
	defer a.progress("%s", doing)()
	return apply(ctx)
}

// progress shows on a terminal how long some work has taken, once that is over a second. Print nothing until after
// done.
func (a *app) progress(format string, args ...any) (done func()) {
	what := fmt.Sprintf(format, args...)
	return a.status(func(taken time.Duration) string { return fmt.Sprintf("%s... %v", what, taken.Round(time.Second)) })
}

// status is progress with a line of the caller's own.
func (a *app) status(line func(taken time.Duration) string) (done func()) {
	if !isTerminal(a.errOut) {
		return func() {}
	}
	start := time.Now()
	stop, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		ticker := time.NewTicker(time.Second)
		defer ticker.Stop()
		for width := 0; ; {
			select {
			case <-ticker.C:
				text := plain(line(time.Since(start)))
				width = max(width, len(text))
				fmt.Fprintf(a.errOut, "\r%-*s", width, text)
			case <-stop:
				fmt.Fprintf(a.errOut, "\r%*s\r", width, "")
				return
			}
		}
	}()
	return func() {
		close(stop)
		<-stopped
	}
}

func isTerminal(stream any) bool {
	file, isFile := stream.(*os.File)
	return isFile && term.IsTerminal(int(file.Fd()))
}

// asking shows progress while work waits for the nodes.
func asking[T any](a *app, work func() (T, error)) (T, error) {
	defer a.progress("Asking the nodes")()
	return work()
}
