package volume

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
	_ "time/tzdata" // the image has no time zones

	"github.com/robfig/cron/v3"
)

const (
	never         = "never"
	day           = 24 * time.Hour
	minInterval   = time.Minute
	maxInterval   = 3660 * day
	dailySpread   = 6 * time.Hour
	scheduleForms = `a cron line such as "0 3 * * *", @hourly, @daily, @weekly, a duration such as 6h, or never`
)

// Schedule says when backups or snapshots are due. The zero value is never.
type Schedule struct {
	text   string
	every  time.Duration
	clock  cron.Schedule // takes and gives what a clock in zone shows, written as UTC
	zone   *time.Location
	spread time.Duration
}

var scheduleWords = map[string]string{
	"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@midnight": "0 0 * * *", "@weekly": "0 0 * * 0",
	"@monthly": "0 0 1 * *", "@yearly": "0 0 1 1 *", "@annually": "0 0 1 1 *",
}

// ParseSchedule reads a cron line, @daily and its like, a duration, or never. Its error does not repeat the text.
func ParseSchedule(text string) (Schedule, error) {
	s := Schedule{text: strings.TrimSpace(text), zone: time.UTC}
	if strings.EqualFold(s.text, never) {
		return Schedule{}, nil
	}
	fields := strings.Fields(s.text)
	if len(fields) == 0 {
		return Schedule{}, errors.New("it is empty: use " + scheduleForms)
	}
	var err error
	name, zone, _ := strings.Cut(fields[0], "=")
	if strings.EqualFold(name, "CRON_TZ") || strings.EqualFold(name, "TZ") {
		if s.zone, err = loadZone(zone); err != nil {
			return Schedule{}, err
		}
		if fields = fields[1:]; len(fields) == 0 {
			return Schedule{}, fmt.Errorf(`it has only a time zone: add a cron line, as in "%s 0 3 * * *"`, s.text)
		}
	}
	for i := range fields {
		fields[i] = strings.ToLower(fields[i])
	}
	switch first := fields[0]; {
	case first == "@every":
		s.every, err = parseInterval(strings.Join(fields[1:], ""))
	case scheduleWords[first] != "" && len(fields) > 1:
		err = fmt.Errorf(`nothing may follow %s: to choose the time, use a cron line such as "0 3 * * *"`, first)
	case scheduleWords[first] != "":
		if s.spread = dailySpread; first == "@hourly" {
			s.spread = time.Hour
		}
		s.clock, err = parseCron(strings.Fields(scheduleWords[first]))
	case scheduleWords["@"+first] != "":
		err = fmt.Errorf("the @ is missing: use @%s", first)
	case strings.ContainsAny(first[:1], `"'`):
		err = errors.New("the quotes are part of the value: remove them")
	case first[0] == '@':
		err = fmt.Errorf("%s is unknown: use %s", first, scheduleForms)
	case slices.Contains([]string{"true", "yes", "on", "enabled"}, first):
		err = errors.New("it does not say when: use " + scheduleForms)
	case slices.Contains([]string{"false", "no", "off", "none", "disabled"}, first):
		err = errors.New("to turn it off, use never")
	case len(fields) == 1, len(fields) < 5 && !strings.Contains(s.text, "*") && strings.ContainsAny(s.text, "wdhms"):
		s.every, err = parseInterval(strings.Join(fields, ""))
	default:
		s.clock, err = parseCron(fields)
	}
	if err != nil {
		return Schedule{}, err
	}
	return s, nil
}

func loadZone(name string) (*time.Location, error) {
	titled := []byte(strings.ToLower(name))
	for i, c := range titled {
		if 'a' <= c && c <= 'z' && (i == 0 || strings.IndexByte("/_-", titled[i-1]) >= 0) {
			titled[i] -= 'a' - 'A'
		}
	}
	if name != "" && string(titled) != "Local" { // nodes need not agree on that
		for _, spelling := range []string{name, string(titled), strings.ToUpper(name)} {
			if zone, err := time.LoadLocation(spelling); err == nil {
				return zone, nil
			}
		}
	}
	return nil, fmt.Errorf("time zone %q is unknown: use a name such as Europe/Berlin or UTC", name)
}

func parseInterval(text string) (time.Duration, error) {
	if text != "" && strings.Trim(text, "0123456789.") == "" {
		return 0, fmt.Errorf("the number has no unit: add m, h, d or w, as in %sh", text)
	}
	every, valid := parseDuration(text)
	switch {
	case !valid:
		return 0, errors.New("it is neither a cron line nor a duration in w, d, h and m: use " + scheduleForms)
	case every < minInterval:
		return 0, errors.New("that is too often: use 1m or more")
	case every > maxInterval:
		return 0, errors.New("that is over ten years: use a shorter time, or never")
	}
	return every, nil
}

var cronFields = []struct{ name, values string }{
	{"minute", "0 to 59"}, {"hour", "0 to 23"}, {"day of the month", "1 to 31"},
	{"month", "1 to 12 or jan to dec"}, {"day of the week", "0 to 7 or sun to sat"},
}

func parseCron(fields []string) (cron.Schedule, error) {
	const order = "minute, hour, day of the month, month and day of the week"
	if len(fields) == len(cronFields)+1 {
		return nil, errors.New("it has 6 fields, not 5: leave out seconds and years, and give " + order)
	}
	if len(fields) != len(cronFields) {
		return nil, fmt.Errorf(`it has %d fields, not 5: give %s, as in "0 3 * * *"`, len(fields), order)
	}
	// The fields go in one by one, since the parser's errors do not say which is wrong.
	line := []string{"*", "*", "*", "*", "*"}
	var clock cron.Schedule
	for i, field := range fields {
		if line[i] = field; i == len(fields)-1 {
			line[i] = sundayAsZero(field)
		}
		var err error
		clock, err = cron.ParseStandard(strings.Join(line, " "))
		// The parser passes over an empty item, and over what follows "*-".
		if err != nil || slices.Contains(strings.Split(field, ","), "") || strings.Contains(field, "*-") {
			return nil, fmt.Errorf("the %s is %q: use %s, a list, a rising range, * or a step such as */2",
				cronFields[i].name, field, cronFields[i].values)
		}
	}
	if clock.Next(time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC)).IsZero() {
		return nil, fmt.Errorf("it is never due, since month %s has no day %s: use a date that exists",
			fields[3], fields[2])
	}
	return clock, nil
}

// sundayAsZero rewrites days of the week for the parser, whose week ends on Saturday.
func sundayAsZero(field string) string {
	names := []string{"sun", "mon", "tue", "wed", "thu", "fri", "sat"}
	items := strings.Split(field, ",")
	for i, item := range items {
		span, stepText, stepped := strings.Cut(item, "/")
		from, to, _ := strings.Cut(span, "-")
		first, err := strconv.Atoi(from)
		if err != nil {
			first = slices.Index(names, from)
		}
		step := 1
		if stepped {
			step, _ = strconv.Atoi(stepText)
		}
		endsOnSunday := span == "7" || to == "7" || first > 0 && (to == "sun" || to == "0")
		if !endsOnSunday || first < 0 || first > 7 || step < 1 {
			continue
		}
		var days []string
		for d := first; d <= 7; d += min(step, 8) {
			days = append(days, strconv.Itoa(d%7))
		}
		items[i] = strings.Join(days, ",")
	}
	return strings.Join(items, ",")
}

// Never reports whether nothing is ever due.
func (s Schedule) Never() bool { return s.text == "" }

func (s Schedule) String() string { return cmp.Or(s.text, never) }

// Next is the first due time after last, or the zero time for never. @daily and its like are put off by a time that
// depends only on key, so that claims do not all start together.
func (s Schedule) Next(last time.Time, key string) time.Time {
	if s.Never() {
		return time.Time{}
	}
	if s.clock == nil {
		return last.Add(s.every)
	}
	var delay time.Duration
	if s.spread > 0 {
		sum := sha256.Sum256([]byte(key))
		delay = time.Duration(binary.BigEndian.Uint64(sum[:])%uint64(s.spread/time.Second)) * time.Second
	}
	after := last.Add(-delay)
	for wall := after.Add(s.offset(after)).UTC(); ; {
		next := s.clock.Next(wall)
		if next.IsZero() { // it looks five years ahead, and a 29 February can be eight away
			wall = wall.AddDate(4, 0, 0)
			continue
		}
		if due := s.firstReached(next); due.After(after) {
			return due.Add(delay).In(last.Location())
		}
		wall = next
	}
}

// firstReached is when the zone's clocks first show wall, or jump over it.
func (s Schedule) firstReached(wall time.Time) time.Time {
	before, after := s.offset(wall.Add(-day)), s.offset(wall.Add(day))
	for _, offset := range []time.Duration{before, after} {
		if instant := wall.Add(-offset); s.offset(instant) == offset {
			return instant
		}
	}
	jump, _ := wall.Add(-before).In(s.zone).ZoneBounds()
	return jump
}

func (s Schedule) offset(at time.Time) time.Duration {
	_, seconds := at.In(s.zone).Zone()
	return time.Duration(seconds) * time.Second
}
