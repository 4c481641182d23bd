package plugin

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/localpath-csi/localpath-csi/pkg/kube/movestore"
	"github.com/localpath-csi/localpath-csi/pkg/kube/placement"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func (a *app) moveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "move (CLAIM... | --from NODE) [--to NODE]",
		Short: "Move claims, with their data, to another node",
		Long: `Move claims, with their data, to another node. They keep their names.

The data is copied while the pods run. They are then evicted, the last changes are sent, and their successors start
on the new node. A pod's claims move together. Without --to, the node is the one with most room where the pods can run.

The cluster carries a move out, so it goes on if this command ends. Run the same command again to follow it.
The exit status is 0 only if everything has moved.`,
		Example: `  # Move a claim, and the others of its pod
  kubectl localpath move data-db-0 --to worker-2

  # Empty a node, at 50Mi a second
  kubectl cordon worker-1
  kubectl localpath move --from worker-1 --rate 50Mi

  # See what is moving, and turn one move back
  kubectl localpath move --list
  kubectl localpath move --cancel data-db-0

  # Go back to the old node, when the new one has died just after it got the claim
  kubectl localpath move --cancel data-db-0 --force`,
		ValidArgsFunction: a.complete(a.claimNames),
	}
	run := &moveRun{app: a}
	cmd.Flags().StringVar(&run.request.To, "to", "", "The node to move to")
	cmd.Flags().StringVar(&run.request.From, "from", "", "Move every volume of this node, in all namespaces")
	cmd.Flags().BoolVar(&run.request.Force, "force", false,
		"Also stop pods that nothing would make again. With --cancel, give up a destination that has failed")
	cmd.Flags().Var(&run.rate, "rate",
		"The most to send in a second, such as 50Mi; 0 is no limit. It also changes a move under way")
	cancel := cmd.Flags().Bool("cancel", false,
		"Turn back the moves of the claims or node named, or a move by its own name")
	list := cmd.Flags().Bool("list", false, "List the moves under way, in all namespaces")
	completeFlag(cmd, "to", a.complete(a.nodeNames))
	completeFlag(cmd, "from", a.complete(a.nodeNames))
	a.addNodeTimeout(cmd)
	a.addPlanFlags(cmd)
	cmd.Args = func(cmd *cobra.Command, args []string) error {
		changed := cmd.Flags().Changed
		switch {
		case changed("to") && run.request.To == "" || changed("from") && run.request.From == "":
			return usageError(cmd, errors.New("--to and --from take a node's name, which is empty here"))
		case *list &&
			(len(args) > 0 || slices.ContainsFunc([]string{"cancel", "from", "to", "rate", "force"}, changed)):
			return usageError(cmd, errors.New("--list lists every move, and starts or changes none"))
		case !*list && (len(args) > 0) == changed("from"):
			return usageError(cmd, errors.New("move takes either claims or --from NODE"))
		}
		return nil
	}
	cmd.RunE = a.run(func(ctx context.Context, args []string) error {
		run.moves = a.cluster.Moves()
		for _, arg := range args {
			run.request.Claims = append(run.request.Claims, volume.Claim{Namespace: a.namespace, Name: claimName(arg)})
		}
		switch {
		case *list:
			return run.list(ctx)
		case *cancel:
			return run.cancel(ctx)
		default:
			return run.move(ctx)
		}
	})
	return cmd
}

// Below this a move would seem to hang, and the number more likely lacks its unit.
const minRate = 64 << 10

// rateFlag is the value of --rate.
type rateFlag struct {
	bytes int64
	given bool
}

func (r *rateFlag) String() string { return volume.FormatBytes(r.bytes) }
func (r *rateFlag) Type() string   { return "size" }

func (r *rateFlag) Set(text string) error {
	amount, err := resource.ParseQuantity(text)
	if err != nil || !amount.IsZero() && (amount.CmpInt64(minRate) < 0 || amount.CmpInt64(1<<50) > 0) {
		return errors.New("use bytes a second, such as 50Mi and at least 64Ki, or 0 for no limit")
	}
	*r = rateFlag{amount.Value(), true}
	return nil
}

type moveItem struct {
	*placement.Step
	Failover *failoverReport `json:"failover,omitempty"`
}

// moveReport is the JSON of every form of move, and of failover.
type moveReport struct {
	Items  []moveItem `json:"items"`
	Notes  []string   `json:"notes,omitempty"`
	DryRun bool       `json:"dryRun"`
}

func (r *moveRun) list(ctx context.Context) error {
	all, err := r.moves.List(ctx)
	if err != nil {
		return err
	}
	var steps []*placement.Step
	var rows [][]string
	failoverHeading := ""
	for _, status := range all {
		step, limit := placement.Of(status), ""
		if status.BytesPerSecond > 0 {
			limit = volume.FormatBytes(status.BytesPerSecond) + "/s"
		}
		if status.Failover != "" {
			failoverHeading = "FAILOVER"
		}
		r.remember(step, status)
		steps = append(steps, step)
		rows = append(rows, []string{
			status.Name, volumesOf(step), status.From, status.To, bar(status.Bytes, status.Total), limit,
			age(status.Began), string(status.Failover), status.Doing(),
		})
	}
	return r.report(steps, nil, func() {
		if len(rows) == 0 {
			r.note("No moves.")
		} else {
			r.table([]string{
				"NAME", "CLAIMS", "FROM", "TO", "COPIED", "+LIMIT", "AGE", failoverHeading, "STATUS",
			}, rows)
		}
	})
}

// toCancel finds the moves under way that the command names.
func (r *moveRun) toCancel(ctx context.Context) (steps []*placement.Step, err error) {
	all, err := r.moves.List(ctx)
	if err != nil {
		return nil, err
	}
	all = slices.DeleteFunc(all, func(m movestore.Summary) bool { return m.Ended() })
	is := func(m movestore.Summary, name volume.Claim) bool {
		return m.Name == name.Name || slices.Contains(m.Claims, name) || slices.Contains(m.Requested, name)
	}
	for _, name := range r.request.Claims {
		if !slices.ContainsFunc(all, func(m movestore.Summary) bool { return is(m, name) }) {
			return nil, fmt.Errorf("%q is neither a move under way nor a claim of namespace %s that is in one: "+
				"see `kubectl localpath move --list`", name.Name, name.Namespace)
		}
	}
	for _, m := range all {
		if r.request.From != "" && m.From == r.request.From ||
			slices.ContainsFunc(r.request.Claims, func(name volume.Claim) bool { return is(m, name) }) {
			steps = append(steps, placement.Of(m))
		}
	}
	if len(steps) == 0 {
		return nil, fmt.Errorf("nothing is moving from node %s: see `kubectl localpath move --list`", r.request.From)
	}
	return steps, nil
}

// cancel leaves the ended VolumeMoves, from which a command that follows those moves learns what became of them.
func (r *moveRun) cancel(ctx context.Context) error {
	steps, err := r.toCancel(ctx)
	if err != nil {
		return err
	}
	for _, step := range steps {
		r.note("Will cancel %s, so that %s stays on %s.", step.Move, volumesOf(step), step.From)
	}
	turnBack := r.moves.Cancel
	if r.request.Force {
		turnBack = r.moves.Revert
		r.note("What a pod has written on a destination that has failed will only be in that node's trash.")
	}
	goOn, err := r.confirm(ctx, "Go on?")
	if err != nil {
		return err
	}
	var cancelled []*placement.Step
	for i := 0; goOn && i < len(steps); i++ {
		if refusal := turnBack(ctx, steps[i].Move); refusal != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", steps[i].Move, refusal))
		} else {
			cancelled = append(cancelled, steps[i])
		}
	}
	for _, step := range cancelled {
		if failure := r.follow(ctx, step); failure != nil {
			r.note("The move is turned back without this command.")
			return errors.Join(err, failure)
		}
		if step.State == placement.Moved {
			err = errors.Join(err, fmt.Errorf("%s was not turned back, since node %s had the volume in service: "+
				"move the claim back, or see `kubectl localpath trash list`", step.Move, step.To))
		}
	}
	return errors.Join(err, r.report(steps, nil, func() {}))
}
