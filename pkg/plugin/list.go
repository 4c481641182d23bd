package plugin

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

const barWidth = 10

// nodeFlags are those of a command that asks nodes.
type nodeFlags struct {
	node     string
	patience time.Duration
}

func addNodeTimeout(cmd *cobra.Command) *nodeFlags {
	flags := &nodeFlags{}
	cmd.Flags().DurationVar(&flags.patience, "node-timeout", 5*time.Second,
		"How long a node may take to answer before it counts as unreachable")
	cmd.PreRunE = func(cmd *cobra.Command, _ []string) error {
		if flags.patience <= 0 {
			return usageError(cmd, fmt.Errorf("--node-timeout is %v, and must be above zero", flags.patience))
		}
		return nil
	}
	return flags
}

func (a *app) addNodeFlags(cmd *cobra.Command) *nodeFlags {
	flags := addNodeTimeout(cmd)
	cmd.Flags().StringVar(&flags.node, "node", "", "Look at this node only")
	completeFlag(cmd, "node", a.complete(func(ctx context.Context, _ []string) []string {
		drivers, _ := a.nodes.Drivers(ctx)
		return slices.Sorted(maps.Keys(drivers))
	}))
	return flags
}

func (a *app) cluster(flags *nodeFlags) inventory.Cluster {
	return inventory.Cluster{Kube: a.kube, API: a.api, Nodes: a.nodes, Timeout: flags.patience, Node: flags.node}
}

// asking shows progress while work waits for the nodes.
func asking[T any](a *app, work func() (T, error)) (T, error) {
	defer a.progress("Asking the nodes")()
	return work()
}

// printList prints a list as a table or as -o asks, and warns of the nodes that are missing from it.
func printList[T any](a *app, list inventory.List[T], none string, headings []string, row func(T) []string) error {
	defer a.warnUnreachable(list.Unreachable)
	return a.print(list, func() {
		if len(list.Items) == 0 {
			a.note("%s", none)
			return
		}
		rows := make([][]string, len(list.Items))
		for i, item := range list.Items {
			rows[i] = row(item)
		}
		a.table(headings, rows)
	})
}

func (a *app) warnUnreachable(nodes []inventory.Unreachable) {
	for _, u := range nodes {
		a.note("warning: node %s is unreachable: %s", u.Node, u.Reason)
	}
}

// namespaceHeading shows a column only under -A.
func (a *app) namespaceHeading() string {
	if a.allNamespaces {
		return "NAMESPACE"
	}
	return ""
}

// inScope ends a sentence about an empty list.
func (a *app) inScope() string {
	if a.allNamespaces {
		return "."
	}
	return " in namespace " + a.namespace + ". -A looks in all of them."
}

// bar draws a share. A soft volume's can be over 100%.
func bar(used, size int64) string {
	if size <= 0 {
		return ""
	}
	share := float64(max(used, 0)) / float64(size)
	filled := int(min(share, 1)*barWidth + 0.5)
	return fmt.Sprintf("[%s%s] %.0f%%", strings.Repeat("#", filled), strings.Repeat(".", barWidth-filled), share*100)
}

// amount is ? for a use that is not known.
func amount(bytes *int64) string {
	if bytes == nil {
		return "?"
	}
	return volume.FormatBytes(*bytes)
}

func age(since time.Time) string { return duration.HumanDuration(time.Since(since)) }
