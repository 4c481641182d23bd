package volume

import (
	"strconv"
	"strings"
)

// FormatBytes writes a size for people to read, in the units of a claim: 512, 1.5Mi, 10Gi.
func FormatBytes(bytes int64) string {
	value, unit := float64(bytes), ""
	for _, larger := range []string{"Ki", "Mi", "Gi", "Ti", "Pi", "Ei"} {
		if value < 1024 {
			break
		}
		value, unit = value/1024, larger
	}
	return strings.TrimSuffix(strconv.FormatFloat(value, 'f', 1, 64), ".0") + unit
}

// KeptFreeNote follows a disk's room in a refusal, since `df` shows more than that. It is empty for 0.
func KeptFreeNote(bytes int64) string {
	if bytes == 0 {
		return ""
	}
	return " (hard volumes leave " + FormatBytes(bytes) + " of it free, by --keep-free-percent)"
}

// Unlimited is the capacity that is reported where sizes are not reserved.
const Unlimited = 1 << 62
