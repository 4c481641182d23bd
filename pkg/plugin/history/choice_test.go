package history

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

func TestWhichPointAWordPicks(t *testing.T) {
	at := func(day, hour int) time.Time { return time.Date(2026, 3, day, hour, 0, 0, 7e8, time.UTC) }
	points := []volume.Point{
		{ID: "2d000001", Time: at(1, 3)}, {ID: "abcd0002", Time: at(1, 14)}, {ID: "abce0003", Time: at(1, 23)},
		{ID: "365d0004", Time: at(2, 0)}, {ID: "ffff0005", Time: at(4, 11)},
	}
	for word, want := range map[string]string{
		"latest": "ffff0005", "abcd": "abcd0002", "f": "ffff0005", "365d": "365d0004", "abc": "2 backups",
		"0123": "no backup 0123", Stamp(at(1, 14)): "abcd0002", "2026-03-01T13:59:59Z": "2d000001",
		"2026-03-01T14:00:00.5Z": "2d000001", "2026-03-01T15:00:00+01:00": "abcd0002", "2026-03-01 14:00": "abcd0002",
		"2026-03-01 14:00:00 UTC": "abcd0002", "2026-03-01": "abce0003", "2026-02-28": "its oldest is of 2026-03-01T03",
		"30m": "ffff0005", "2h ago": "365d0004", "2d": "365d0004", "2d13h": "abcd0002", "1w ago": "at or before",
		"": "neither", "ago": "neither", "-2h": "neither", "yesterday": "neither", "2026-13-01": "neither",
	} {
		choice, err := ParseChoice(word, at(4, 12).Add(-time.Millisecond))
		var point volume.Point
		if err == nil {
			point, err = choice.pick(volume.Backups, volume.Claim{Namespace: "shop", Name: "data"}, points)
		}
		if got := fmt.Sprint(point.ID, err); !strings.Contains(got, want) {
			t.Errorf("%q gives %s, want %s", word, got, want)
		}
	}
}
