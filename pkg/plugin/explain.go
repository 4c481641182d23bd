package plugin

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/localpath-csi/localpath-csi/pkg/plugin/explain"
	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func (a *app) explainCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "explain CLAIM|pod/NAME|statefulset/NAME|pv/NAME",
		Short: "Say why something is Pending, will not mount or will not go, and what to do",
		Long: `Say why something is Pending, will not mount or will not go, and what to do.

For a bound claim it shows the chain from pod to directory. It changes nothing, ` +
			"and says what it was not allowed to read.",
		Example: `  # Why is this claim Pending?
  kubectl localpath explain data-db-0

  # Why does this pod not start?
  kubectl localpath explain pod/db-0 -n shop

  # Why does this PV not go away?
  kubectl localpath explain pv/pvc-0d6f3c1e-5a7b-4c92-b1e4-7f20c8a9d355`,
		Args: takes(1, 2, "one of CLAIM, pod/NAME, statefulset/NAME and pv/NAME"),
		ValidArgsFunction: func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
			return a.complete(func(ctx context.Context, _ []string) []string {
				return a.explainable(ctx, args, typed)
			})(cmd, args, typed)
		},
	}
	a.addNodeTimeout(cmd)
	a.addOutput(cmd)
	cmd.RunE = a.run(func(ctx context.Context, args []string) error {
		report, err := asking(a, func() (*explain.Report, error) { return a.explain(ctx, strings.Join(args, "/")) })
		if err != nil {
			return err
		}
		return a.print(report, func() { a.sayReport(report) })
	})
	return cmd
}

func (a *app) explain(ctx context.Context, arg string) (*explain.Report, error) {
	kind, name, hasKind := strings.Cut(arg, "/")
	if !hasKind {
		kind, name = "pvc", arg
	}
	switch strings.ToLower(kind) {
	case "pvc", "claim", "persistentvolumeclaim", "persistentvolumeclaims":
		return explain.Claim(ctx, a.cluster, a.namespace, name)
	case "po", "pod", "pods":
		return explain.Pod(ctx, a.cluster, a.namespace, name)
	case "sts", "statefulset", "statefulsets", "statefulset.apps":
		return explain.StatefulSet(ctx, a.cluster, a.namespace, name)
	case "pv", "persistentvolume", "persistentvolumes":
		return explain.PV(ctx, a.cluster, name)
	}
	return nil, fmt.Errorf("cannot explain a %q: name a CLAIM, pod/NAME, statefulset/NAME or pv/NAME, "+
		"and give a namespace with -n", kind)
}

// explainable lists the claims, and the objects of any kind that the typed text could begin.
func (a *app) explainable(ctx context.Context, args []string, typed string) []string {
	if len(args) > 0 {
		return nil
	}
	all := metav1.ListOptions{}
	found := a.claimNames(ctx, nil)
	offer := func(kind string, list func() []string) {
		if typed != "" && (strings.HasPrefix(kind, typed) || strings.HasPrefix(typed, kind)) {
			for _, name := range list() {
				found = append(found, kind+name)
			}
		}
	}
	offer("pod/", func() []string { return names(a.kube.CoreV1().Pods(a.namespace).List(ctx, all)) })
	offer("statefulset/", func() []string { return names(a.kube.AppsV1().StatefulSets(a.namespace).List(ctx, all)) })
	offer("pv/", func() []string { return names(a.kube.CoreV1().PersistentVolumes().List(ctx, all)) })
	return found
}

func (a *app) sayReport(r *explain.Report) {
	kind := strings.NewReplacer("PersistentVolumeClaim", "Claim", "PersistentVolume", "PV").Replace(r.Kind)
	verdict := ""
	switch {
	case len(r.Findings) > 0:
	case len(r.Volumes) == 0:
		verdict = " It has no bound claim."
	case len(r.Unchecked) > 0:
		verdict = " Nothing that could be checked is wrong with its storage."
	default:
		verdict = " Nothing is wrong with its storage."
	}
	state := "is " + r.Status
	if r.Status == explain.StatusMissing {
		state = "does not exist"
	}
	a.say("%s %s %s.%s", kind, strings.TrimPrefix(r.Namespace+"/"+r.Name, "/"), state, verdict)
	for _, f := range r.Findings {
		a.say("")
		a.say("Cause: %s", f.Cause)
		for _, detail := range f.Details {
			a.say("       - %s", detail)
		}
		a.say("Fix:   %s", f.Remedy)
		if f.Command != "" {
			a.say("         %s", f.Command)
		}
	}
	if len(r.Findings) == 0 || a.output == "wide" {
		for _, chain := range r.Volumes {
			a.say("")
			a.sayChain(chain)
		}
	}
	if len(r.Unchecked) > 0 {
		a.say("")
		a.say("Not checked: %s.", strings.Join(r.Unchecked, ", "))
	}
}

func (a *app) sayChain(c explain.Chain) {
	link := func(what, name string, notes ...string) {
		if name == "" {
			return
		}
		notes = slices.DeleteFunc(notes, func(note string) bool { return note == "" })
		if len(notes) > 0 {
			name += " (" + strings.Join(notes, ", ") + ")"
		}
		a.say("%-6s %s", what, name)
	}
	labelled := func(label, value string) string {
		if value == "" {
			return ""
		}
		return label + " " + value
	}
	for _, m := range c.Mounts {
		link("Pod", m.Pod, m.Phase, labelled("at", strings.Join(m.Paths, " and ")))
	}
	link("Claim", c.Claim, volume.FormatBytes(c.Size), labelled("class", c.Class))
	link("PV", c.Volume, labelled("reclaim policy", c.Policy))
	link("Node", c.Node)
	if c.Backend == string(volume.Shared) {
		link("Share", c.Disk, labelled("in use on", strings.Join(c.MountedOn, " and ")))
	} else {
		link("Disk", c.Disk)
	}
	used := ""
	if c.Used != nil {
		used = volume.FormatBytes(*c.Used) + " used"
	}
	link("Path", c.Path, labelled("backend", c.Backend), used)
	if s := c.Standby; inventory.IsWhole(s) {
		link("Copy", "standby on "+s.Node, standbyAge(s)+" old")
	}
}
