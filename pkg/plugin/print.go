package plugin

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/duration"
	"sigs.k8s.io/yaml"

	"github.com/localpath-csi/localpath-csi/pkg/plugin/inventory"
	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// format is the value of -o. Empty is text.
type format string

var formats = []string{"json", "yaml", "wide"}

func (f *format) String() string { return string(*f) }
func (f *format) Type() string   { return "format" }

func (f *format) Set(text string) error {
	if !slices.Contains(formats, text) {
		return errors.New("use json, yaml or wide")
	}
	*f = format(text)
	return nil
}

// addOutput gives a command -o, which print and table read.
func (a *app) addOutput(cmd *cobra.Command) {
	cmd.Flags().VarP(&a.output, "output", "o", "One of json, yaml and wide")
	completeFlag(cmd, "output", cobra.FixedCompletions(formats, cobra.ShellCompDirectiveNoFileComp))
}

func (a *app) structured() bool { return a.output == "json" || a.output == "yaml" }

// print writes a result as JSON or YAML if -o asks for that, and otherwise calls text.
func (a *app) print(result any, text func()) error {
	if !a.structured() {
		text()
		return nil
	}
	data, err := json.MarshalIndent(result, "", "  ")
	if err != nil {
		return err
	}
	data = []byte(escapeJSON(string(data)) + "\n")
	if a.output == "yaml" {
		text, err := yaml.JSONToYAML(data)
		if err != nil {
			return err
		}
		// The library leaves characters that reorder text as they are. For those the JSON stays, which is also YAML.
		if escapeJSON(string(text)) == string(text) {
			data = text
		}
	}
	_, err = a.out.Write(data)
	return err
}

// say writes one line of the result. Whatever it is given stays plain text on that line.
func (a *app) say(format string, args ...any) {
	fmt.Fprintln(a.out, plain(fmt.Sprintf(format, args...)))
}

// note is say for what is no part of the result: plans, progress and warnings.
func (a *app) note(format string, args ...any) {
	fmt.Fprintln(a.errOut, plain(fmt.Sprintf(format, args...)))
}

// table writes rows as kubectl does. A heading that begins with + is shown only under -o wide, and one that is empty
// never.
func (a *app) table(headings []string, rows [][]string) {
	w := tabwriter.NewWriter(a.out, 0, 0, 3, ' ', 0)
	for r, row := range append([][]string{headings}, rows...) {
		var cells []string
		for i, cell := range row {
			if headings[i] == "" || headings[i][0] == '+' && a.output != "wide" {
				continue
			}
			if r == 0 {
				cell = strings.TrimPrefix(cell, "+")
			} else if cell == "" {
				cell = "-"
			}
			cells = append(cells, plain(cell))
		}
		fmt.Fprintln(w, strings.Join(cells, "\t"))
	}
	_ = w.Flush() // a closed output ends the process by itself
}

// isControl reports whether a character can move a terminal's cursor, change its state or reorder its text.
func isControl(r rune) bool {
	return unicode.In(r, unicode.Cc, unicode.Bidi_Control, unicode.Zl, unicode.Zp)
}

// plain spells out such characters, and bytes that are not UTF-8.
func plain(text string) string {
	var safe strings.Builder
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		if isControl(r) || r == utf8.RuneError && size == 1 {
			safe.WriteString(strings.Trim(strconv.QuoteToASCII(text[:size]), `"`))
		} else {
			safe.WriteString(text[:size])
		}
		text = text[size:]
	}
	return safe.String()
}

// escapeJSON escapes those that encoding/json lets through, which leaves the values as they were.
func escapeJSON(text string) string {
	var safe strings.Builder
	for _, r := range text {
		if r != '\n' && isControl(r) {
			fmt.Fprintf(&safe, `\u%04x`, r)
		} else {
			safe.WriteRune(r)
		}
	}
	return safe.String()
}

const barWidth = 10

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
