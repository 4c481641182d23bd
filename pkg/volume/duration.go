package volume

import (
	"cmp"
	"regexp"
	"strconv"
	"time"
)

// longest is what any longer time is read as. It is short of what a time.Duration can hold.
const longest = 100_000 * day

var weeksDaysAndRest = regexp.MustCompile(`^(?:(\d{1,9})w)?(?:(\d{1,9})d)?([\d.hms]*)$`)

// parseDuration is time.ParseDuration with weeks and days, and with no sign.
func parseDuration(text string) (_ time.Duration, valid bool) {
	parts := weeksDaysAndRest.FindStringSubmatch(text)
	if text == "" || parts == nil {
		return 0, false
	}
	weeks, _ := strconv.ParseInt(parts[1], 10, 64)
	days, _ := strconv.ParseInt(parts[2], 10, 64)
	rest, err := time.ParseDuration(cmp.Or(parts[3], "0"))
	whole := time.Duration(min(weeks*7+days, int64(longest/day))) * day
	return whole + min(rest, longest-whole), err == nil
}
