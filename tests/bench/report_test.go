//go:build bench

package bench

import (
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"
)

type row struct{ what, measured, against, ratio, target, result string }

var report []row

func verdict(met bool) string {
	if met {
		return "met"
	}
	return "MISSED"
}

func comparison(what string, measured time.Duration, other string, its time.Duration) (row, float64) {
	ratio := measured.Seconds() / its.Seconds()
	return row{what, short(measured), other + " " + short(its), fmt.Sprintf("%.2fx", ratio), "-", "-"}, ratio
}

// reportBeside records a comparison that has no target.
func reportBeside(what string, measured time.Duration, other string, its time.Duration) {
	r, _ := comparison(what, measured, other, its)
	report = append(report, r)
}

// reportWithin records a time that may be at most limit times its floor.
func reportWithin(what string, measured time.Duration, floor string, its time.Duration, limit float64) {
	r, ratio := comparison(what, measured, floor, its)
	r.target, r.result = fmt.Sprintf("<= %gx", limit), verdict(ratio <= limit)
	report = append(report, r)
}

// reportFaster records a time that must beat a peer's by a factor.
func reportFaster(what string, measured time.Duration, peer string, its time.Duration, factor float64) {
	r, ratio := comparison(what, measured, peer, its)
	r.ratio = fmt.Sprintf("%.2fx faster", 1/ratio)
	r.target, r.result = fmt.Sprintf(">= %gx faster", factor), verdict(1/ratio >= factor)
	report = append(report, r)
}

// reportUnder records a figure whose target is absolute.
func reportUnder(what string, measured, limit float64, unit string) {
	report = append(report, row{
		what, fmt.Sprintf("%.3g %s", measured, unit), "-", "-", fmt.Sprintf("< %g %s", limit, unit),
		verdict(measured < limit),
	})
}

func short(d time.Duration) string {
	if d < time.Second {
		return fmt.Sprintf("%.3g ms", d.Seconds()*1000)
	}
	return fmt.Sprintf("%.3g s", d.Seconds())
}

// printReport writes a Markdown table, ready for docs/performance.md.
func printReport(out io.Writer) {
	if len(report) == 0 {
		return
	}
	fmt.Fprintln(out)
	table := tabwriter.NewWriter(out, 0, 0, 1, ' ', 0)
	head := []row{
		{
			"Figure", "Measured", "Floor or peer", "Ratio", "Target", "Result",
		}, {"---", "---", "---", "---", "---", "---"},
	}
	for _, r := range append(head, report...) {
		fmt.Fprintf(table, "| %s\t|\n",
			strings.Join([]string{r.what, r.measured, r.against, r.ratio, r.target, r.result}, "\t| "))
	}
	_ = table.Flush() // there is nowhere else to report it
	if quick {
		fmt.Fprintln(out,
			"\nQUICK is set: the targets are for the full sizes, so these results say nothing about them.")
	}
}
