package mirror

import "time"

// SetWriteDelay shortens how long a change counts as recent.
func SetWriteDelay(delay time.Duration) { writeDelay, largeWriteDelay = delay, delay }
