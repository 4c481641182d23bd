package volume

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"
)

func retention(t rapid.TB, text string) Retention {
	t.Helper()
	r, err := ParseRetention(text)
	if err != nil {
		t.Fatalf("%q: %v", text, err)
	}
	return r
}

func TestParseRetention(t *testing.T) {
	for text, want := range map[string]string{
		"24h,7d,4w,6m,2y": "24h,7d,4w,6m,2y", " 4W , 7d\n": "7d,4w", "7 d 4 w": "7d,4w", "0h,1y,": "1y",
	} {
		if got := retention(t, text).String(); got != want {
			t.Errorf("%q: got %q, want %q", text, got, want)
		}
	}
	for text, want := range map[string]string{
		"": "empty", "7": "7 has no unit", "7d,4": "4 has no unit", "0d,0w": "keep nothing", "7d,8D": "twice",
		"-1d": `"-1d"`, "1.5d": `"1.5d"`, "7days": `"7days"`, "d": `"d"`, "9999999d": "too many", "7d;4w": `";4w"`,
	} {
		if r, err := ParseRetention(text); err == nil || !strings.Contains(err.Error(), want) || !r.IsZero() {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
	for _, want := range []Retention{{}, retention(t, "7d,2y")} {
		got := retention(t, "1h")
		if text, err := json.Marshal(want); err != nil || json.Unmarshal(text, &got) != nil || got != want {
			t.Errorf("%q came back as %q: %v", want, got, err)
		}
	}
}

func TestWhatExpires(t *testing.T) {
	// Each point is its time and a mark: - if it expires, m if it is manual, o if it is of another line.
	for keep, marked := range map[string][]string{
		"2d": {"2026-03-01 10:00-", "2026-03-02 09:00-", "2026-03-02 10:00", "2026-03-04 10:00"},
		"7d": {"2025-03-02 08:00", "2025-03-02 09:00-", "2025-03-02 10:00", "2025-03-04 10:00"},
		"2w": {"2025-12-27 10:00-", "2025-12-28 10:00", "2025-12-29 10:00-", "2026-01-04 10:00"},
		"1h": {"2026-03-03 11:00m-", "2026-03-04 10:00m", "2026-03-05 10:00-", "2026-03-06 10:00"},
		"1d": {"2026-01-01 10:00o", "2026-03-04 10:00", "2026-03-05 10:00o", "2030-01-01 00:00", "2030-01-01 01:00"},
		"1m,2y": {
			"2024-06-01 00:00-", "2025-06-01 00:00-", "2025-12-31 23:59", "2026-02-01 00:00-", "2026-03-01 00:00",
		},
	} {
		var points []Point
		var got, want []string
		for _, text := range marked {
			point := Point{ID: text, Time: instant(text[:16]), Line: "a", Manual: strings.Contains(text, "m")}
			if strings.Contains(text, "o") {
				point.Line = "other"
			}
			if points = append(points, point); strings.HasSuffix(text, "-") {
				want = append(want, text)
			}
		}
		for _, point := range retention(t, keep).Expired(points, "a", instant("2026-03-10 12:00")) {
			got = append(got, point.ID)
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s: got %q, want %q", keep, got, want)
		}
	}
}

func TestRetentionNeverTakesWhatMustStay(t *testing.T) {
	now := instant("2026-03-10 12:00")
	rapid.Check(t, func(r *rapid.T) {
		var keep Retention
		total := 0
		for unit := range keep.counts {
			keep.counts[unit] = rapid.IntRange(0, 5).Draw(r, "count")
			total += keep.counts[unit]
		}
		var points []Point
		var newest time.Time
		for i, age := range rapid.SliceOfN(rapid.IntRange(-50, 40000), 0, 60).Draw(r, "ages") {
			point := Point{
				ID: fmt.Sprint(i), Time: now.Add(-time.Duration(age) * 25 * time.Minute),
				Line: rapid.SampledFrom([]string{"a", "a", "b"}).Draw(r, "line"), Manual: rapid.Bool().Draw(r, "m"),
			}
			if points = append(points, point); point.Line == "a" && age >= 0 && point.Time.After(newest) {
				newest = point.Time
			}
		}
		young := func(p Point) bool { return p.Time.After(now) || p.Manual && now.Sub(p.Time) <= 7*day }
		expired := keep.Expired(points, "a", now)
		left := slices.Clone(points)
		for _, p := range expired {
			if keep.IsZero() || p.Line != "a" || young(p) {
				r.Fatalf("%+v expired", p)
			}
			left = slices.DeleteFunc(left, func(other Point) bool { return other.ID == p.ID })
		}
		if again := keep.Expired(left, "a", now); len(again) > 0 {
			r.Fatalf("a second pass takes %+v", again)
		}
		isNewest := func(p Point) bool { return p.Line == "a" && p.Time.Equal(newest) }
		if !newest.IsZero() && !slices.ContainsFunc(left, isNewest) {
			r.Fatalf("the newest expired")
		}
		counted := slices.DeleteFunc(left, func(p Point) bool { return p.Line != "a" || young(p) })
		if total > 0 && len(counted) > total {
			r.Fatalf("%s keeps %d", keep, len(counted))
		}
		// Backups that fail for years lose nothing.
		counted = slices.DeleteFunc(points, func(p Point) bool { return p.Manual || p.Time.After(now) })
		if len(keep.Expired(counted, "a", now)) != len(keep.Expired(counted, "a", now.AddDate(9, 0, 0))) {
			r.Fatalf("time alone expires points")
		}
	})
}
