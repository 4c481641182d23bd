package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"path"
	"slices"
	"strings"
	"text/tabwriter"
)

const accountPrefix = "system:serviceaccount:"

// event has the fields of an audit event that matter here.
type event struct {
	AuditID, Verb, UserAgent string
	User                     struct{ Username string }
	ObjectRef                struct{ APIGroup, Resource, Subresource, Namespace string }
	ResponseStatus           struct {
		Code    int
		Message string
	}
}

type tally struct {
	rights  []right
	used    map[right]int
	refused map[string]int
	seen    map[string]bool // a watch is logged when it begins and when it ends
}

func newTally(rights []right) *tally {
	return &tally{rights: rights, used: map[right]int{}, refused: map[string]int{}, seen: map[string]bool{}}
}

func (t *tally) read(log io.Reader) error {
	for decoder := json.NewDecoder(log); ; {
		var e event
		// An API server that was killed may have left half a line.
		if err := decoder.Decode(&e); errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("it is no audit log in JSON: %w", err)
		}
		t.count(e)
	}
}

func (t *tally) count(e event) {
	program, _, _ := strings.Cut(e.UserAgent, "/")
	ours := slices.ContainsFunc(t.rights, func(r right) bool { return r.user == e.User.Username })
	// Tests of the policy borrow a plugin's token.
	if !ours || strings.HasSuffix(program, ".test") || t.seen[e.AuditID] {
		return
	}
	t.seen[e.AuditID] = true
	about := e.ObjectRef
	asked := right{
		e.User.Username, about.Namespace, about.APIGroup, path.Join(about.Resource, about.Subresource), e.Verb,
	}
	if e.ResponseStatus.Code == http.StatusForbidden {
		t.refused[fmt.Sprintf("%s\t%s %s\t%s", program, asked.verb, asked.resource,
			refuser(e.ResponseStatus.Message))]++
		return
	}
	// The narrower right gets the credit.
	if !slices.Contains(t.rights, asked) {
		asked.namespace = ""
	}
	t.used[asked]++
}

// refuser sums up a refusal without its object's name, so that like ones count together.
func refuser(message string) string {
	if _, rule, found := strings.Cut(message, "denied request: "); found {
		return fmt.Sprintf("policy: %q", rule)
	}
	if strings.Contains(message, "is forbidden: User ") {
		return "RBAC"
	}
	return "other admission, as in a namespace that is being deleted"
}

func (t *tally) write(out io.Writer) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "ACCOUNT\tNAMESPACE\tRESOURCE\tVERB\tREQUESTS")
	for _, r := range t.rights {
		requests := "UNUSED"
		if t.used[r] > 0 {
			requests = fmt.Sprint(t.used[r])
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\n", r.user[strings.LastIndex(r.user, ":")+1:],
			cmp.Or(r.namespace, "all"), r.resource, r.verb, requests)
	}
	if len(t.refused) == 0 {
		fmt.Fprintln(table, "\nNo request was refused.")
	} else {
		fmt.Fprintln(table, "\nPROGRAM\tREFUSED\tBY\tREQUESTS")
	}
	for _, line := range slices.Sorted(maps.Keys(t.refused)) {
		fmt.Fprintf(table, "%s\t%d\n", line, t.refused[line])
	}
	return table.Flush()
}
