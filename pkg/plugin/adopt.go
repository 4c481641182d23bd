package plugin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/localpath-csi/localpath-csi/pkg/plugin/adopt"
)

func (a *app) adoptCommand() *cobra.Command {
	var m adopt.Migration
	var copying *copyFlags
	cmd := &cobra.Command{
		Use:   "adopt [CLAIM... | pv/NAME... | --all] [--classes] [--copy] [--undo]",
		Short: "Take over from local-path or nfs-subdir-external-provisioner, or copy any other driver's claims",
		Long: `Turn the PVs of local-path-provisioner or nfs-subdir-external-provisioner into the driver's, where they
are, shared volumes too. Nothing is copied, the claims stay, and running pods keep running. It prints its plan first.
It can be interrupted anywhere and run again.

With --copy, give claims of any other driver new volumes with the same data, and keep the old ones until --release.
Where it can, that copies while their pods run, and stops those briefly. The plan says if they stop for the whole copy.

The exit status is 1 if anything was refused or failed. The rest is still done, except that --copy ends at a failure.`,
		Example: `  # See what replacing local-path would do
  kubectl localpath adopt --all --classes --dry-run

  # Try one claim, and hand it back
  kubectl localpath adopt -n shop data-db-0
  kubectl localpath adopt -n shop data-db-0 --undo

  # Replace local-path: every volume, and the classes under their own names
  kubectl localpath adopt --all --classes

  # Copy two claims from Longhorn, and later erase their old volumes
  kubectl localpath adopt --copy -n shop data-db-0 data-db-1
  kubectl localpath adopt --copy -n shop data-db-0 data-db-1 --release`,
		ValidArgsFunction: a.complete(a.claimNames),
		PreRunE: func(cmd *cobra.Command, args []string) error {
			if err := cmp.Or(copying.check(cmd, m.Undo, args), checkAdoptFlags(&m, args)); err != nil {
				return usageError(cmd, err)
			}
			return nil
		},
	}
	cmd.RunE = a.run(func(ctx context.Context, args []string) error {
		if copying.copy {
			return a.copyIn(ctx, copying, m.Undo, args)
		}
		m.Kube, m.API, m.Nodes = a.kube, a.cluster.API, a.nodes
		if len(args) > 0 || cmd.Flags().Changed("namespace") && !a.allNamespaces {
			m.Namespace = a.namespace
		}
		for _, arg := range args {
			if pv := pvName(arg); pv != arg {
				m.PVs = append(m.PVs, pv)
			} else if !slices.Contains(m.Claims, claimName(arg)) {
				m.Claims = append(m.Claims, claimName(arg))
			}
		}
		return a.adopt(ctx, &m)
	})
	flags := cmd.Flags()
	flags.BoolVar(&m.All, "all", false,
		"Every volume of local-path's and nfs-subdir's, shared ones too, in all namespaces unless -n names one")
	flags.BoolVar(&m.Classes, "classes", false,
		"Carry over local-path's paths, and recreate its and nfs-subdir's classes under their own names")
	flags.BoolVar(&m.Undo, "undo", false, "Hand back what was adopted, or copy back what was copied")
	flags.Bool("allow-fs-group", false, "")
	_ = flags.MarkDeprecated("allow-fs-group", "an adoption no longer lets fsGroup change files")
	flags.StringArrayVar(&m.Provisioners, "provisioner", nil,
		"Only this provisioner's; needed if local-path or nfs-subdir has an unusual name; repeatable")
	flags.StringVar(&m.ConfigMap, "config",
		"", "local-path's ConfigMap as NAMESPACE/NAME, if it is not the only local-path-config")
	flags.StringArrayVar(&m.Bases, "base-path", nil,
		"A folder of local-path's volumes that its ConfigMap no longer lists; repeatable")
	copying = a.addCopyFlags(cmd)
	a.addAllNamespaces(cmd)
	a.addPlanFlags(cmd)
	return cmd
}

func checkAdoptFlags(m *adopt.Migration, args []string) error {
	switch {
	case m.All && len(args) > 0:
		return errors.New("give claims or --all, not both")
	case !m.All && !m.Classes && len(args) == 0:
		return errors.New("say what to adopt: claims, --all or --classes")
	}
	for _, base := range m.Bases {
		if !path.IsAbs(base) || path.Clean(base) == "/" {
			return fmt.Errorf("--base-path is %q: use an absolute path other than /", base)
		}
	}
	return nil
}

func (a *app) adopt(ctx context.Context, m *adopt.Migration) error {
	done := a.progress("Reading the cluster and asking the nodes")
	plan, err := m.Plan(ctx)
	done()
	if err != nil {
		return err
	}
	verb, past := "adopt", "adopted"
	if m.Undo {
		verb, past = "hand back", "handed back"
	}
	a.notePlan(plan, verb)
	total := plan.Count(adopt.Planned)
	if total == 0 && plan.Config == "" {
		a.note("Nothing to %s.", verb)
	} else if goOn, err := a.confirm(ctx, "Go on?"); err != nil {
		return err
	} else if goOn {
		count := 0
		err = m.Apply(ctx, plan, func(name string, outcome adopt.Outcome) {
			count++
			a.note("[%d/%d] %s: %s", count, total, name, describeOutcome(outcome, past))
		})
		if err != nil {
			return err
		}
	}
	err = a.print(plan, func() {
		if count := plan.Count(adopt.Done); count > 0 {
			a.say("%d of %d %s.", count, len(plan.Volumes)+len(plan.Classes)-plan.Count(adopt.Unchanged), past)
		}
	})
	if err != nil || a.dryRun {
		return err
	}
	return leftOut(plan, past)
}

func (a *app) notePlan(plan *adopt.Plan, verb string) {
	for _, notice := range plan.Notices {
		a.note("Note: %s", notice)
		a.note("")
	}
	if plan.Config != "" {
		a.note("Configuration:")
		a.note("  %s", plan.Config)
	}
	if len(plan.Volumes) > 0 {
		a.note("Volumes:")
	}
	for _, v := range plan.Volumes {
		place := ""
		if v.Node != "" {
			place = fmt.Sprintf(" (%s:%s)", v.Node, v.Path)
		}
		a.note("  %s%s: %s", v.Name(), place, describeOutcome(v.Outcome, verb))
	}
	if len(plan.Classes) > 0 {
		a.note("Classes:")
	}
	for _, class := range plan.Classes {
		a.note("  %s: %s", class.Name, describeOutcome(class.Outcome, describeRecreation(class)))
	}
	if len(plan.Differences) > 0 {
		a.note("What will be different:")
	}
	for _, difference := range plan.Differences {
		a.note("  - %s", difference)
	}
}

func describeRecreation(class *adopt.Class) string {
	words := []string{"recreate with provisioner " + class.Provisioner}
	if class.Default {
		words = append(words, "still the default")
	}
	for _, name := range slices.Sorted(maps.Keys(class.Parameters)) {
		words = append(words, fmt.Sprintf("%s=%s", name, class.Parameters[name]))
	}
	return strings.Join(words, ", ")
}

func describeOutcome(outcome adopt.Outcome, action string) string {
	words := map[adopt.Status]string{
		adopt.Planned: action, adopt.Done: action, adopt.Unchanged: "nothing to do",
		adopt.Refused: "refused", adopt.Failed: "failed",
	}[outcome.Status]
	if outcome.Reason == "" {
		return words
	}
	return words + ": " + outcome.Reason
}

// leftOut names what was not done, since a long plan has scrolled away by now.
func leftOut(plan *adopt.Plan, past string) error {
	var lines []string
	add := func(name string, outcome adopt.Outcome) {
		if outcome.Status != adopt.Done && outcome.Status != adopt.Unchanged {
			lines = append(lines, plain("  "+name+": "+describeOutcome(outcome, "")))
		}
	}
	for _, v := range plan.Volumes {
		add(v.Name(), v.Outcome)
	}
	for _, class := range plan.Classes {
		add("class "+class.Name, class.Outcome)
	}
	if lines == nil {
		return nil
	}
	return fmt.Errorf("%d not %s:\n%s", len(lines), past, strings.Join(lines, "\n"))
}
