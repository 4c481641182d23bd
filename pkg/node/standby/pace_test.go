package standby

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/localpath-csi/localpath-csi/pkg/engine"
)

// runRounds follows a pace for an hour, and gives the greatest age of the copy once it has settled.
func runRounds(age, takes, pause time.Duration, err error) (oldest time.Duration, count int) {
	var p pace
	for began := time.Now(); time.Since(began) < time.Hour; count++ {
		time.Sleep(time.Until(p.due(age)))
		start := time.Now()
		if time.Sleep(takes); count > 1 {
			oldest = max(oldest, time.Since(p.instant))
		}
		p.ended(start, engine.Round{Instant: start, Paused: pause}, err)
	}
	return oldest, count
}

func TestRoundsKeepTheAgeAndAreNotMuchMoreFrequent(t *testing.T) {
	for age, takes := range map[time.Duration]time.Duration{
		5 * time.Second: 300 * time.Millisecond, time.Minute: 10 * time.Second, 10 * time.Minute: time.Second,
	} {
		synctest.Test(t, func(t *testing.T) {
			if oldest, count := runRounds(age, takes, 0, nil); oldest > age || count > int(2*time.Hour/age) {
				t.Errorf("for an age of %s, %d rounds let the copy get %s old", age, count, oldest)
			}
		})
	}
}

func TestPausesTakeUnderAHundredthOfTheTimeEvenIfRoundsFail(t *testing.T) {
	for _, err := range []error{nil, errors.New("broken")} {
		synctest.Test(t, func(t *testing.T) {
			const pause = time.Second
			if _, count := runRounds(5*time.Second, 2*pause, pause, err); time.Duration(count)*pause >= time.Hour/100 {
				t.Errorf("with the result %v, an hour has %d pauses", err, count)
			}
		})
	}
}

func TestSlowRoundsTakeHalfOfTheTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		if _, count := runRounds(5*time.Second, time.Minute, 0, nil); count < 29 || count > 32 {
			t.Errorf("an hour has %d rounds of a minute", count)
		}
	})
}

func TestRoundsThatFailBackOffToAboutAMinute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		if _, count := runRounds(5*time.Second, 0, 0, errors.New("broken")); count < 50 || count > 70 {
			t.Errorf("an hour has %d tries", count)
		}
	})
}

func TestAStandbyThatHasLostItsCopyGetsARoundAtOnce(t *testing.T) {
	p := pace{instant: time.Now()}
	if p.connected(p.instant, time.Second); time.Until(p.due(time.Hour)) < 50*time.Minute {
		t.Error("a new connection alone brings a round")
	}
	if p.connected(time.Time{}, time.Second); time.Until(p.due(time.Hour)) > 0 {
		t.Error("no round is due")
	}
}

func TestALateAnswerMakesNoCopySeemYounger(t *testing.T) {
	const delay = 20 * time.Second
	instant := time.Now()
	for _, p := range []pace{{}, {instant: instant}} {
		if p.connected(instant.Add(delay), delay); !p.instant.Equal(instant) {
			t.Errorf("it is off by %s", p.instant.Sub(instant))
		}
	}
}

func TestARoundWaitsForItsTurnOnlyAsLongAsItCan(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, start := New(Options{}), time.Now()
		give := s.takeSlot(t.Context(), "b", time.Minute)
		s.takeSlot(t.Context(), "b", time.Minute)
		s.takeSlot(t.Context(), "c", time.Minute)
		s.takeSlot(t.Context(), "b", time.Second)() // it has had no slot, and frees none
		time.AfterFunc(2*time.Second, give)
		if s.takeSlot(t.Context(), "b", time.Minute); time.Since(start) != 3*time.Second {
			t.Errorf("they have waited for %s", time.Since(start))
		}
	})
}
