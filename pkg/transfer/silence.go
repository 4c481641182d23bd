package transfer

import (
	"net"
	"time"
)

// maxSilence is how soon a peer that has vanished is noticed. It also ends a stream whose reader takes nothing for that
// long.
const maxSilence = 30 * time.Second

// keepAlive covers a connection that has nothing to send, and limitSilence one that has.
var keepAlive = net.KeepAliveConfig{Enable: true, Idle: maxSilence / 3, Interval: maxSilence / 6, Count: 4}
