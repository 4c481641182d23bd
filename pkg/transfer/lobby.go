package transfer

import (
	"errors"
	"net"
	"sync"
	"time"

	"golang.org/x/time/rate"
	"k8s.io/klog/v2"
)

// A full lobby is served well within a greeting's time, so one address cannot keep the others out.
const (
	maxUnknown        = 64
	maxUnknownPerHost = 16
	lookUpsPerSecond  = 10
)

var errCrowded = errors.New("too many connections are waiting to be identified")

// lobby bounds what callers can cost before they are known: connections, questions to the directory, and lines in the
// log.
type lobby struct {
	lookUps    *rate.Limiter
	complaints rate.Sometimes

	mu     sync.Mutex
	total  int
	byHost map[string]int
}

func newLobby() *lobby {
	return &lobby{
		lookUps:    rate.NewLimiter(lookUpsPerSecond, lookUpsPerSecond),
		complaints: rate.Sometimes{First: 10, Interval: 10 * time.Second},
		byHost:     map[string]int{},
	}
}

func (l *lobby) enter(from net.Addr) (leave func(), err error) {
	host, _, _ := net.SplitHostPort(from.String())
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.total >= maxUnknown || l.byHost[host] >= maxUnknownPerHost {
		return nil, errCrowded
	}
	l.total++
	l.byHost[host]++
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.total--
		if l.byHost[host]--; l.byHost[host] == 0 {
			delete(l.byHost, host)
		}
	}, nil
}

func (l *lobby) complain(err error, from net.Addr) {
	l.complaints.Do(func() { klog.ErrorS(err, "Refused a connection to the transfer port", "from", from.String()) })
}
