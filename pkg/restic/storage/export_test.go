package storage

import (
	"context"
	"time"
)

// OpenImpatiently is Open for a bucket, with a limit in place of each of its timeouts.
func OpenImpatiently(ctx context.Context, c Config, limit time.Duration) (Storage, error) {
	where, err := parseLocation(c.Repository)
	if err != nil {
		return nil, err
	}
	return openBucket(ctx, c, where, patience{probe: limit, silence: limit, retry: limit, backOff: time.Millisecond})
}
