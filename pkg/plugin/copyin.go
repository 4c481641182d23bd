package plugin

import (
	"context"
	"errors"
	"fmt"
	"os/signal"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/plugin/copyin"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// copyFlags are those of `adopt --copy`.
type copyFlags struct {
	copy, release, discardWrites bool
	class, node, size            string
}

func (a *app) addCopyFlags(cmd *cobra.Command) *copyFlags {
	f, flags := &copyFlags{}, cmd.Flags()
	flags.BoolVar(&f.copy, "copy", false, "Copy claims of any other driver to new volumes, and keep the old ones")
	flags.StringVar(&f.class, "class", "",
		"With --copy, the class of the new volumes (default: the default class if it is the driver's, or its plainest)")
	flags.StringVar(&f.node, "node", "", "With --copy, the node of the new volumes (default: that of their pods)")
	flags.StringVar(&f.size, "size", "", "With --copy, a larger size for each new volume, such as 10Gi")
	flags.BoolVar(&f.release, "release", false, "With --copy, erase the volumes that the claims have left")
	flags.BoolVar(&f.discardWrites, "discard-writes", false,
		"With --copy --undo, go back to the old volumes as they were left, without what was written since")
	completeFlag(cmd, "node", a.complete(a.nodeNames))
	completeFlag(cmd, "class", a.complete(func(ctx context.Context, _ []string) []string {
		return names(a.kube.StorageV1().StorageClasses().List(ctx, metav1.ListOptions{}))
	}))
	return f
}

func (f *copyFlags) check(cmd *cobra.Command, undo bool, args []string) error {
	given := func(names ...string) string {
		if i := slices.IndexFunc(names, cmd.Flags().Changed); i >= 0 {
			return "--" + names[i]
		}
		return ""
	}
	forNew := given("class", "size")
	if !f.copy {
		if flag := given("class", "node", "size", "release", "discard-writes"); flag != "" {
			return errors.New(flag + " goes with --copy")
		}
		return nil
	}
	switch inPlace := given("all", "all-namespaces", "classes", "provisioner", "config", "base-path"); {
	case inPlace != "":
		return errors.New(inPlace + " does not go with --copy")
	case len(args) == 0 || slices.ContainsFunc(args, func(arg string) bool { return pvName(arg) != arg }):
		return errors.New("--copy takes the names of claims")
	case f.release && undo:
		return errors.New("give --release or --undo, not both")
	case f.release && f.node != "":
		return errors.New("--node does not go with --release")
	case f.discardWrites && !undo:
		return errors.New("--discard-writes goes with --undo")
	case forNew != "" && (f.release || undo):
		return errors.New(forNew + " is for new volumes, which --undo and --release do not make")
	}
	return nil
}

func (a *app) copyIn(ctx context.Context, f *copyFlags, undo bool, args []string) error {
	// A terminal that has gone must not leave an app stopped.
	signal.Ignore(syscall.SIGPIPE)
	if !signal.Ignored(syscall.SIGHUP) { // as under nohup
		var stop func()
		ctx, stop = signal.NotifyContext(ctx, syscall.SIGHUP)
		defer stop()
	}
	size, err := parseSize(f.size)
	if err != nil {
		return err
	}
	r := &copyin.Request{
		Kube: a.kube, API: a.cluster.API, Nodes: a.nodes,
		Class: f.class, Node: f.node, Size: size, Undo: undo, DiscardWrites: f.discardWrites,
	}
	for _, arg := range args {
		if claim := a.namedClaim(arg); !slices.Contains(r.Claims, claim) {
			r.Claims = append(r.Claims, claim)
		}
	}
	plan := r.Plan
	if f.release {
		plan = r.PlanRelease
	}
	steps, err := asking(a, func() ([]*copyin.Step, error) { return plan(ctx) })
	if err != nil {
		return err
	}
	for _, step := range steps {
		a.noteCopyStep(step)
	}
	if slices.ContainsFunc(steps, func(step *copyin.Step) bool { return step.State == copyin.Planned }) {
		goOn, err := a.confirm(ctx, "Go on?")
		if err != nil {
			return err
		}
		if goOn {
			a.applyCopySteps(ctx, r, steps)
		}
	}
	err = a.print(struct {
		Steps []*copyin.Step `json:"steps"`
	}{steps}, func() { a.sayCopyHint(steps) })
	return errors.Join(err, a.copiesLeftOut(steps))
}

func claimsOf(step *copyin.Step) string {
	var claims []string
	for _, v := range step.Volumes {
		claims = append(claims, v.Claim.String())
	}
	return strings.Join(claims, ", ")
}

func (a *app) noteCopyStep(step *copyin.Step) {
	claims, first := claimsOf(step), step.Volumes[0]
	switch {
	case step.State == copyin.Refused:
		a.note("%s: refused: %s", claims, step.Reason)
		return
	case step.State == copyin.Unchanged:
		a.note("%s: nothing to do: %s", claims, step.Reason)
		return
	case step.Action == copyin.Release && first.Erases:
		a.note("%s: have %s erase PV %s and its data", claims, first.Driver, first.Kept)
		return
	case step.Action == copyin.Release:
		a.note("%s: delete PV %s. No provisioner made it, so its data stays where it is.", claims, first.Kept)
		return
	case step.Action == copyin.Cancel:
		a.note("%s: cancel the unfinished copy", claims)
		return
	case step.Action == copyin.Copy:
		a.note("%s: copy from %s to class %s on node %s", claims, first.Driver, step.Class, step.Node)
	case step.Action == copyin.CopyBack:
		a.note("%s: copy back over the old volume, on node %s", claims, step.Node)
	default:
		a.note("%s: go back to the old volume, WITHOUT what was written since the switch", claims)
	}
	if step.Resumes {
		a.note("  goes on where an earlier command stopped")
	}
	switch pods := strings.Join(step.Pods, ", "); {
	case step.Live:
		a.note("  stops pod %s for the last changes", pods)
	case pods != "" && step.Action == copyin.GoBack:
		a.note("  restarts pod %s", pods)
	case pods != "":
		a.note("  stops pod %s for the whole copy", pods)
	}
	for _, v := range step.Volumes {
		a.note("  keeps the present volume of %s as PV %s", v.Claim.Name, v.Kept)
		if v.Retains {
			a.note("  gives %s the reclaim policy Retain, since its old class kept deleted data", v.Claim.Name)
		}
	}
}

// applyCopySteps ends at the first failure, which may well await the other replicas too.
func (a *app) applyCopySteps(ctx context.Context, r *copyin.Request, steps []*copyin.Step) {
	for _, step := range steps {
		if step.State != copyin.Planned {
			continue
		}
		report, done := a.watchCopy(claimsOf(step))
		err := r.Apply(ctx, step, report)
		done()
		if err != nil && ctx.Err() != nil { // the error of an interrupted command is not shown
			for line := range strings.SplitSeq(claimsOf(step)+": "+step.Reason, "\n") {
				a.note("%s", line)
			}
		}
		if err != nil {
			return
		}
		outcome := map[copyin.Action]string{
			copyin.Copy: "copied", copyin.CopyBack: "back on the old volume", copyin.GoBack: "back on the old volume",
			copyin.Cancel: "cancelled", copyin.Release: "released PV " + step.Volumes[0].Kept,
		}[step.Action]
		if step.DowntimeSeconds > 0 {
			outcome += fmt.Sprintf("; the app was down for %.1fs", step.DowntimeSeconds)
		}
		if !a.structured() {
			a.say("%s: %s", claimsOf(step), outcome)
		}
	}
}

// watchCopy shows progress: on a terminal in one line, and otherwise as a line for each stage and now and then.
func (a *app) watchCopy(claims string) (report func(copyin.Progress), done func()) {
	describe := func(p copyin.Progress) string {
		if p.Total == 0 {
			return claims + ": " + p.Doing
		}
		return fmt.Sprintf("%s: %s, %s of %s", claims, p.Doing, volume.FormatBytes(p.Read),
			volume.FormatBytes(max(p.Total, p.Read)))
	}
	var latest atomic.Pointer[copyin.Progress]
	latest.Store(&copyin.Progress{})
	if isTerminal(a.errOut) {
		return func(p copyin.Progress) { latest.Store(&p) }, a.status(func(taken time.Duration) string {
			return fmt.Sprintf("%s... %v", describe(*latest.Load()), taken.Round(time.Second))
		})
	}
	var logged time.Time
	return func(p copyin.Progress) {
		if last := latest.Swap(&p); p.Doing != last.Doing || p.Read != last.Read && time.Since(logged) >= logEvery {
			logged = time.Now()
			a.note("%s", describe(p))
		}
	}, func() {}
}

func (a *app) sayCopyHint(steps []*copyin.Step) {
	var left []string
	for _, step := range steps {
		if step.State == copyin.Done && step.Action != copyin.Release && step.Action != copyin.Cancel {
			for _, v := range step.Volumes {
				left = append(left, v.Claim.Name)
			}
		}
	}
	if len(left) > 0 {
		a.say("The volumes that were left are kept. To erase them once all is well, run")
		a.say("  kubectl localpath adopt --copy --release -n %s %s", a.namespace, strings.Join(left, " "))
	}
}

// copiesLeftOut names what was not done, since the plan has scrolled away by now.
func (a *app) copiesLeftOut(steps []*copyin.Step) error {
	var errs []error
	for _, step := range steps {
		switch {
		case step.State == copyin.Failed:
			errs = append(errs, errors.New(claimsOf(step)+": "+step.Reason))
		case step.State == copyin.Refused:
			errs = append(errs, errors.New(claimsOf(step)+" was refused"))
		case step.State == copyin.Planned && !a.dryRun:
			errs = append(errs, errors.New(claimsOf(step)+" was not begun"))
		}
	}
	return errors.Join(errs...)
}
