package pause

import (
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/localpath-csi/localpath-csi/pkg/host/cgroup"
)

// A cgroup has one switch, so marks on it say who wants it frozen. Nobody waits for another: after a race the deadman
// freezes again at its next look, or the pause finds that it was broken.
const (
	// guardMark says that a deadman is to thaw the group. It names the deadman's state folder.
	guardMark = "guard"
	// pauseMark says until when, by bootClock, a pause holds a group that no other program has frozen.
	pauseMark = "pause"

	// farOff keeps sums of times from overflowing.
	farOff = 365 * 24 * time.Hour
)

// bootClock is the same for all processes, cannot be set, and goes on while the machine sleeps.
func bootClock() time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &now) // fails only for a clock that Linux does not have
	return time.Duration(now.Nano())
}

// onBootClock reads bootClock first, so that a delay makes the result earlier.
func onBootClock(t time.Time) time.Duration {
	now := bootClock()
	return now + min(time.Until(t), farOff)
}

func guarded(group *cgroup.Group) bool {
	owner, _ := group.Mark(guardMark)
	return owner != ""
}

func paused(group *cgroup.Group) bool {
	text, _ := group.Mark(pauseMark)
	until, _ := time.ParseDuration(text)
	return bootClock() < until
}

// markPaused may fail, which is no worse than a race.
func markPaused(group *cgroup.Group, until time.Time) {
	_ = group.SetMark(pauseMark, onBootClock(until).String())
}

// unmarkPaused may fail, since the mark runs out.
func unmarkPaused(group *cgroup.Group) { _ = group.SetMark(pauseMark, "") }

// ownerName is the guardMark of a state folder's deadmen. It keeps two drivers on one node apart.
func ownerName(stateFd uintptr) (string, error) {
	var stat unix.Stat_t
	err := unix.Fstat(int(stateFd), &stat)
	return strconv.FormatUint(stat.Dev, 10) + ":" + strconv.FormatUint(stat.Ino, 10), err
}
