package volume

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func instant(text string) time.Time {
	parsed, err := time.Parse("2006-01-02 15:04", text)
	if err != nil {
		panic(err)
	}
	return parsed
}

func schedule(t rapid.TB, text string) Schedule {
	t.Helper()
	s, err := ParseSchedule(text)
	if err != nil {
		t.Fatalf("%q: %v", text, err)
	}
	return s
}

func TestWhenSchedulesAreDue(t *testing.T) {
	// Each row is a schedule, a start and the times that follow, in UTC. 2026-03-04 is a Wednesday.
	for _, row := range [][]string{
		{"0 3 * * *", "2026-03-04 03:00", "2026-03-05 03:00"},
		{"  0   3\t* * *\r\n", "2026-03-04 02:59", "2026-03-04 03:00"},
		{"0 3 * * 7", "2026-03-04 00:00", "2026-03-08 03:00", "2026-03-15 03:00"},
		{"0 3 * * 6-7", "2026-03-04 00:00", "2026-03-07 03:00", "2026-03-08 03:00", "2026-03-14 03:00"},
		{"0 3 * * SAT-SUN", "2026-03-04 00:00", "2026-03-07 03:00", "2026-03-08 03:00", "2026-03-14 03:00"},
		{"0 3 * * 1-7/3", "2026-03-04 00:00", "2026-03-05 03:00", "2026-03-08 03:00", "2026-03-09 03:00"},
		{"0 3 * * 0-7", "2026-03-07 12:00", "2026-03-08 03:00", "2026-03-09 03:00"},
		{"0 0 1 Jan,jul *", "2026-03-04 00:00", "2026-07-01 00:00", "2027-01-01 00:00"},
		{"0 0 29 2 *", "2096-03-01 00:00", "2104-02-29 00:00"},
		{"6h", "2026-03-04 00:07", "2026-03-04 06:07"},
		{"90M", "2026-03-04 00:00", "2026-03-04 01:30"},
		{"1d 12h", "2026-03-04 00:00", "2026-03-05 12:00"},
		{"1w", "2026-03-04 00:00", "2026-03-11 00:00"},
		{"@Every  1m", "2026-03-04 00:00", "2026-03-04 00:01"},
		{"tz=america/new_york 0 3 * * *", "2026-03-04 00:00", "2026-03-04 08:00"},
		// 02:30 is skipped in March, and comes twice in October.
		{"CRON_TZ=Europe/Berlin 30 2 * * *", "2026-03-28 01:30", "2026-03-29 01:00", "2026-03-30 00:30"},
		{"CRON_TZ=Europe/Berlin 30 2 * * *", "2026-10-24 00:30", "2026-10-25 00:30", "2026-10-26 01:30"},
		{"CRON_TZ=Europe/Berlin 30 2 * * *", "2026-10-25 01:10", "2026-10-26 01:30"},
		{"CRON_TZ=Europe/Berlin */30 * * * *", "2026-03-29 00:30", "2026-03-29 01:00", "2026-03-29 01:30"},
	} {
		s := schedule(t, row[0])
		if s.Never() || s.String() != strings.TrimSpace(row[0]) {
			t.Errorf("%q reads as %q", row[0], s)
		}
		for i := 2; i < len(row); i++ {
			if got := s.Next(instant(row[i-1]), "key"); !got.Equal(instant(row[i])) {
				t.Errorf("%q after %s: got %s, want %s", row[0], row[i-1], got, row[i])
			}
		}
	}
	for _, s := range []Schedule{{}, schedule(t, " Never\n")} {
		if !s.Never() || s.String() != "never" || !s.Next(time.Now(), "").IsZero() {
			t.Errorf("%#v is not never", s)
		}
	}
}

func TestAMistakeInAScheduleIsNamed(t *testing.T) {
	for text, want := range map[string]string{
		"": "empty", "daily": "use @daily", "true": "does not say when", "false": "use never", "6": "no unit",
		"30s": "1m or more", "0h": "1m or more", "-6h": "neither", "6 hours": "neither", "1mo": "neither",
		"999999999w": "ten years", "@every": "neither", "@reboot": "@reboot is unknown", "@daily 3": "nothing may",
		"0 0 3 * * *": "6 fields", "0 3 * *": "4 fields", "0 0 30 2 *": "month 2 has no day 30", `"@daily"`: "quotes",
		"60 3 * * *": `minute is "60"`, "0 24 * * *": `hour is "24"`, "0 3 * * 8": `week is "8"`,
		", 3 * * *": "minute", "*/0 * * * *": "minute", "CRON_TZ=Europe/Berlin": "only a time zone",
		"CRON_TZ=Mars 0 3 * * *": `"Mars" is unknown`, "TZ=Local @daily": "unknown", "TZ= @daily": "unknown",
		"TZ=UTC TZ=UTC 3 * * *": "minute",
	} {
		if s, err := ParseSchedule(text); err == nil || !strings.Contains(err.Error(), want) || !s.Never() {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestWordsSpreadClaimsAndKeepTheirRhythm(t *testing.T) {
	for word, want := range map[string]struct {
		first  string
		spread time.Duration
	}{
		"@hourly": {"2026-03-04 13:00", time.Hour}, "@daily": {"2026-03-05 00:00", 6 * time.Hour},
		"@MIDNIGHT": {"2026-03-05 00:00", 6 * time.Hour}, "@weekly": {"2026-03-08 00:00", 6 * time.Hour},
		"@monthly": {"2026-04-01 00:00", 6 * time.Hour}, "@yearly": {"2027-01-01 00:00", 6 * time.Hour},
		"@annually": {"2027-01-01 00:00", 6 * time.Hour},
	} {
		s, first := schedule(t, word), instant(want.first)
		var sixths [6]int
		for claim := range 200 {
			key := fmt.Sprint("ns/data-", claim)
			due := s.Next(first.Add(-time.Second), key)
			delay := due.Sub(first)
			if delay < 0 || delay >= want.spread {
				t.Fatalf("%s is due at %s", word, due)
			}
			sixths[delay*6/want.spread]++
			if next := s.Next(due, key); next.Sub(due) < time.Hour || next.Sub(due)%time.Hour != 0 {
				t.Fatalf("%s is due at %s, and then at %s", word, due, next)
			}
		}
		for _, count := range sixths {
			if count < 15 || count > 55 {
				t.Errorf("%s is spread as %v", word, sixths)
			}
		}
	}
}

func TestADailyTimeIsDueOnceADayInEveryZone(t *testing.T) {
	zones := []string{
		"Europe/Berlin", "America/New_York", "America/Santiago", "America/Havana", "Australia/Lord_Howe",
		"Africa/Cairo", "Asia/Kathmandu", "Pacific/Auckland",
	}
	rapid.Check(t, func(r *rapid.T) {
		hour, minute := rapid.IntRange(0, 23).Draw(r, "hour"), rapid.IntRange(0, 59).Draw(r, "minute")
		zone := rapid.SampledFrom(zones).Draw(r, "zone")
		s := schedule(r, fmt.Sprintf("CRON_TZ=%s %d %d * * *", zone, minute, hour))
		due := s.Next(instant("2026-01-01 00:00").AddDate(rapid.IntRange(0, 20).Draw(r, "years"), 0, 0), "")
		for range 366 {
			next := s.Next(due, "")
			if gap := next.Sub(due); gap < 23*time.Hour || gap > 25*time.Hour {
				r.Fatalf("%s follows %s", next, due)
			}
			if late := s.Next(due.Add(50*time.Minute), ""); !late.Equal(next) {
				r.Fatalf("a late run at %s is followed by %s", due, late)
			}
			due = next
		}
	})
}

func TestAnyScheduleIsRefusedOrMovesOn(t *testing.T) {
	field := rapid.OneOf(rapid.Just("*"), rapid.StringMatching(`(\*|[0-9]|[0-3][0-9]|sun|feb)([-,/][0-9]){0,2}`),
		rapid.StringMatching(`(@every|@daily|TZ=|TZ=CET|[0-9]{1,3}[wdhms]|[-,/?]{1,2})`), rapid.String())
	rapid.Check(t, func(r *rapid.T) {
		count := rapid.SampledFrom([]int{5, 5, 5, 1, 2, 6}).Draw(r, "count")
		s, err := ParseSchedule(strings.Join(rapid.SliceOfN(field, count, count).Draw(r, "fields"), " "))
		last := time.Unix(rapid.Int64Range(0, 1<<32).Draw(r, "last"), 5)
		if err == nil && !s.Never() && !s.Next(last, "key").After(last) {
			r.Fatalf("%s follows %s", s.Next(last, "key"), last)
		}
	})
}
