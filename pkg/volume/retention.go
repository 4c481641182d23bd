package volume

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
)

const (
	periodUnits    = "hdwmy"
	keepManualFor  = 7 * day
	retentionForms = "for how many hours, days, weeks, months and years to keep one each, as in 24h,7d,4w,6m,2y"
)

// Retention says for how many hours, days, weeks, months and years one Point each is kept. The zero value keeps all.
type Retention struct {
	counts [len(periodUnits)]int
}

// ParseRetention reads a list such as 24h,7d,4w,6m,2y. Its error does not repeat the text.
func ParseRetention(text string) (Retention, error) {
	rest := strings.ToLower(text)
	separates := func(c rune) bool { return c == ',' || unicode.IsSpace(c) }
	take := func(wanted func(rune) bool) string {
		all := rest
		rest = strings.TrimLeftFunc(rest, wanted)
		return all[:len(all)-len(rest)]
	}
	var r Retention
	var seen string
	for take(separates); rest != ""; take(separates) {
		item, _, _ := strings.Cut(rest, ",")
		number := take(unicode.IsDigit)
		take(unicode.IsSpace)
		unit := take(unicode.IsLetter)
		count, err := strconv.ParseUint(number, 10, 20)
		switch {
		case errors.Is(err, strconv.ErrRange):
			return Retention{}, fmt.Errorf("%s is too many: use at most a million", number)
		case err == nil && strings.TrimSpace(item) == number:
			return Retention{}, fmt.Errorf("%s has no unit: say %s", number, retentionForms)
		case err != nil || len(unit) != 1 || !strings.Contains(periodUnits, unit):
			return Retention{}, fmt.Errorf("%q is no whole number with a unit: say %s", item, retentionForms)
		case strings.Contains(seen, unit):
			return Retention{}, fmt.Errorf("the unit %s is given twice: keep one", unit)
		}
		seen += unit
		r.counts[strings.Index(periodUnits, unit)] = int(count)
	}
	switch {
	case seen == "":
		return Retention{}, errors.New("it is empty: say " + retentionForms)
	case r.IsZero():
		return Retention{}, errors.New("that would keep nothing: make one count 1 or more")
	}
	return r, nil
}

// IsZero reports whether nothing expires.
func (r Retention) IsZero() bool { return r == Retention{} }

// String is empty for the zero value.
func (r Retention) String() string {
	var items []string
	for i, count := range r.counts {
		if count > 0 {
			items = append(items, strconv.Itoa(count)+periodUnits[i:i+1])
		}
	}
	return strings.Join(items, ",")
}

// MarshalText gives String.
func (r Retention) MarshalText() ([]byte, error) { return []byte(r.String()), nil }

// UnmarshalText reads what MarshalText gave.
func (r *Retention) UnmarshalText(text []byte) (err error) {
	if *r = (Retention{}); len(text) > 0 {
		*r, err = ParseRetention(string(text))
	}
	return err
}

// Expired gives the points of a line that need not be kept, oldest first. As in restic, only periods that have a
// point count, so time alone expires nothing that a period keeps, and the newest point always stays.
func (r Retention) Expired(points []Point, line string, now time.Time) []Point {
	if r.IsZero() {
		return nil
	}
	// A point from a wrong clock must not push out the real ones.
	past := slices.DeleteFunc(slices.Clone(points), func(p Point) bool { return p.Line != line || p.Time.After(now) })
	slices.SortFunc(past, func(a, b Point) int { return cmp.Or(b.Time.Compare(a.Time), cmp.Compare(b.ID, a.ID)) })
	var expired []Point
	var newer [len(periodUnits)]int
	left := r.counts
	for i, point := range past {
		keep := point.Manual && now.Sub(point.Time) <= keepManualFor
		periods := periodsOf(point.Time)
		for unit, period := range periods {
			if left[unit] > 0 && (i == 0 || period != newer[unit] || i == len(past)-1) {
				keep = true
				left[unit]--
			}
		}
		if newer = periods; !keep {
			expired = append(expired, point)
		}
	}
	slices.Reverse(expired)
	return expired
}

// periodsOf numbers the hour, day, week, month and year that a time is in.
func periodsOf(t time.Time) [len(periodUnits)]int {
	t = t.UTC()
	weekYear, week := t.ISOWeek()
	date := t.Year()*1000 + t.YearDay()
	return [...]int{date*24 + t.Hour(), date, weekYear*100 + week, t.Year()*100 + int(t.Month()), t.Year()}
}
