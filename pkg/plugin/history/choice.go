package history

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// Latest is the word for the newest point.
const Latest = "latest"

// A word such as 7d could be an age or the start of an ID. From this length on it is first tried as an ID.
const shortestLikelyID = 4

// Choice is a user's word for one point. The zero Choice is the newest.
type Choice struct {
	id    string    // the start of one
	until time.Time // the last instant that it may hold
}

var (
	hexadecimal = regexp.MustCompile(`^[0-9a-f]{1,64}$`)
	daysFirst   = regexp.MustCompile(`^(\d{1,4})([dw])(.*)$`)
)

// ParseChoice reads Latest, a time, an age or the start of an ID. A time with no zone is in UTC.
func ParseChoice(text string, now time.Time) (Choice, error) {
	text = strings.TrimSpace(text)
	if text == Latest {
		return Choice{}, nil
	}
	choice := Choice{until: parseTime(text)}
	if age, isAge := parseAge(text); isAge {
		choice.until = now.Add(-age)
	}
	if hexadecimal.MatchString(text) && (choice.until.IsZero() || len(text) >= shortestLikelyID) {
		choice.id = text
	}
	if choice.newest() {
		return choice, fmt.Errorf("%q is neither an ID nor a time: use the start of an ID, %s, an age such as 2h or "+
			"3d, or a time such as 2026-03-01T14:00:00+01:00 or, in UTC, \"2026-03-01 14:00\"", text, Latest)
	}
	return choice, nil
}

// parseTime gives the end of the second or the day that a text names, since points are printed to the second.
func parseTime(text string) time.Time {
	if day, err := time.Parse(time.DateOnly, text); err == nil {
		return day.AddDate(0, 0, 1).Add(-time.Nanosecond)
	}
	text = strings.Replace(strings.TrimSuffix(text, " UTC"), " ", "T", 1)
	for _, layout := range []string{time.RFC3339, "2006-01-02T15:04:05", "2006-01-02T15:04Z07:00", "2006-01-02T15:04"} {
		if at, err := time.Parse(layout, text); err == nil {
			if at.Nanosecond() == 0 {
				at = at.Add(time.Second - time.Nanosecond)
			}
			return at
		}
	}
	return time.Time{}
}

// parseAge is time.ParseDuration with days or weeks in front, and "ago" behind.
func parseAge(text string) (age time.Duration, ok bool) {
	text = strings.TrimSpace(strings.TrimSuffix(text, "ago"))
	if parts := daysFirst.FindStringSubmatch(text); parts != nil {
		days, _ := strconv.Atoi(parts[1]) // they are digits
		if parts[2] == "w" {
			days *= 7
		}
		if age, text = time.Duration(days)*24*time.Hour, parts[3]; text == "" {
			return age, true
		}
	}
	rest, err := time.ParseDuration(text)
	return age + rest, err == nil && rest > 0 && age+rest > 0
}

func (c Choice) newest() bool { return c.id == "" && c.until.IsZero() }

// pick chooses among a claim's points, of which the oldest is first.
func (c Choice) pick(k volume.Keeping, claim volume.Claim, points []volume.Point) (none volume.Point, err error) {
	see := fmt.Sprintf("see `kubectl localpath %ss -n %s %s`", k, claim.Namespace, claim.Name)
	if len(points) == 0 {
		return none, noPoints(k, claim)
	}
	if c.id != "" {
		fitting := slices.DeleteFunc(slices.Clone(points), func(p volume.Point) bool {
			return !strings.HasPrefix(p.ID, c.id)
		})
		switch {
		case len(fitting) == 1:
			return fitting[0], nil
		case len(fitting) > 1:
			return none, fmt.Errorf("%d %ss of claim %s have an ID that begins with %s: give more of it, and %s",
				len(fitting), k, claim, c.id, see)
		case c.until.IsZero():
			return none, fmt.Errorf("claim %s has no %s %s: %s", claim, k, c.id, see)
		}
	}
	for _, p := range slices.Backward(points) {
		if c.newest() || !p.Time.After(c.until) {
			return p, nil
		}
	}
	return none, fmt.Errorf("claim %s has no %s at or before %s, and its oldest is of %s: %s", claim, k,
		Stamp(c.until), Stamp(points[0].Time), see)
}

func noPoints(k volume.Keeping, claim volume.Claim) error {
	return fmt.Errorf("claim %s has no %ss: see `kubectl localpath %[2]ss -A`", claim, k)
}

// Stamp writes an instant so that ParseChoice finds its point again.
func Stamp(at time.Time) string { return at.UTC().Format(time.RFC3339) }

// noteEarlierVolume warns that the newest point may be of a claim that was made again empty.
func (c Choice) noteEarlierVolume(picked volume.Point, points []volume.Point) []string {
	for _, p := range slices.Backward(points) {
		if c.newest() && p.Line != picked.Line {
			return []string{fmt.Sprintf("this has %s. An earlier volume of the claim had %s at %s: for that, "+
				"pass --at %s", volume.FormatBytes(picked.Bytes), volume.FormatBytes(p.Bytes), Stamp(p.Time),
				p.ShortID())}
		}
	}
	return nil
}

// PickBackup finds one backup of a claim, which need not exist.
func (c Client) PickBackup(
	ctx context.Context, claim volume.Claim, choice Choice,
) (_ Point, warnings []string, _ error) {
	found, err := c.backups(ctx, claim)
	if err != nil {
		return Point{}, nil, err
	}
	points, err := pointsOf(volume.Backups, found)
	if err != nil {
		return Point{}, nil, err
	}
	point, err := choice.pick(volume.Backups, claim, points)
	warnings = append(damageOf(volume.Backups, found), choice.noteEarlierVolume(point, points)...)
	return mark(point, c.clusterID(ctx)), warnings, err
}
