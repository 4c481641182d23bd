package main

import (
	"encoding/json"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/localpath-csi/localpath-csi/pkg/api/nodeapi"
	"github.com/localpath-csi/localpath-csi/pkg/api/noderpc"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// repairCommands are the node's half of what `kubectl localpath` does. They know nothing of PVs and claims.
func repairCommands() []*cobra.Command {
	takes := func(count int, use, short string) *cobra.Command {
		return &cobra.Command{Use: use, Short: short, Args: cobra.ExactArgs(count)}
	}
	return []*cobra.Command{
		adminCommand(takes(0, "trash", "List the deleted volumes that can be restored"), noderpc.ListTrash,
			noRequest, showTrash),
		adminCommand(takes(1, "restore ID", "Take a volume out of the trash"), noderpc.Restore, firstArgument,
			func(w io.Writer, v nodeapi.Volume) { row(w, "Its data is at %s.", v.Path) }),
		adminCommand(takes(1, "purge ID", "Erase a volume in the trash now"), noderpc.Purge, firstArgument, done),
		adminCommand(takes(2, "assign ID NAMESPACE/CLAIM", "Note which claim a volume is for"), noderpc.Assign,
			assignment, done),
		adminCommand(takes(1, "delete ID", "Delete a volume or snapshot, whether or not the cluster still names it"),
			noderpc.Delete, firstArgument, done),
		adminCommand(takes(1, "remove-stray PATH", "Erase a directory that belongs to no volume"), noderpc.RemoveStray,
			firstArgument, done),
		adminCommand(takes(0, "adopt", "Record the directories described on standard input as volumes"), noderpc.Adopt,
			adoptions, showAdopted),
		adminCommand(takes(1, "disown ID", "Drop an adopted volume's record, and leave its directory"), noderpc.Disown,
			firstArgument, done),
		adminCommand(takes(1, "keep-copy ID", "Put in service a standby, or a copy that an abandoned move has left"),
			noderpc.KeepCopy, firstArgument, done),
	}
}

func done(w io.Writer, _ noderpc.None) { row(w, "Done.") }

func assignment(_ *cobra.Command, args []string) (nodeapi.Assignment, error) {
	namespace, name, _ := strings.Cut(args[1], "/")
	if namespace == "" || name == "" {
		return nodeapi.Assignment{}, fmt.Errorf("the claim is %q: give it as NAMESPACE/CLAIM", args[1])
	}
	return nodeapi.Assignment{ID: volume.ID(args[0]), Claim: volume.Claim{Namespace: namespace, Name: name}}, nil
}

func adoptions(cmd *cobra.Command, _ []string) (asked []nodeapi.Adoption, err error) {
	if err := json.NewDecoder(cmd.InOrStdin()).Decode(&asked); err != nil {
		return nil, fmt.Errorf("standard input must be a JSON list of adoptions (`kubectl localpath adopt` writes "+
			"it): %w", err)
	}
	return asked, nil
}

func showAdopted(w io.Writer, answers []nodeapi.Adopted) {
	for _, answer := range answers {
		row(w, "%s\t%s\t%s", answer.Volume.ID, answer.Volume.Path, answer.Refusal)
	}
}

func showTrash(w io.Writer, trash []nodeapi.Trashed) {
	row(w, "ID\tCLAIM\tUSED\tDELETED\tEXPIRES")
	for _, v := range trash {
		expires := "never"
		if !v.Expires.IsZero() {
			expires = v.Expires.Format(time.RFC3339)
		}
		row(w, "%s\t%s\t%s\t%s\t%s", v.ID, v.Claim, volume.FormatBytes(v.Used), v.Since.Format(time.RFC3339), expires)
	}
}
