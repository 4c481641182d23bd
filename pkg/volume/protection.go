package volume

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"
)

// Each of these is a class parameter, and after policyPrefix an annotation.
const (
	standbyKey       = "standby"
	failoverKey      = "failover"
	maxDataLossKey   = "maxDataLoss"
	onNodeLossKey    = "onNodeLoss"
	nodeLossAfterKey = "nodeLossAfter"
	onDrainKey       = "onDrain"
)

// MinStandby is the youngest that a standby can be asked to be.
const MinStandby = 5 * time.Second

// FailoverMode says when a standby is promoted unasked.
type FailoverMode string

const (
	FailoverManual FailoverMode = "manual"
	FailoverFenced FailoverMode = "fenced" // when the node is known to be gone
	FailoverAuto   FailoverMode = "auto"   // also when it has been silent for long
)

// Action is what becomes of a volume when its node is lost or drained.
type Action string

const (
	Wait     Action = "wait"
	Restore  Action = "restore"
	Recreate Action = "recreate"
	Stay     Action = "stay"
	Move     Action = "move"
)

// Protection is what a class and a claim ask for against the loss of a node.
type Protection struct {
	Standby time.Duration // the greatest age of the copy; 0 for none
	// NoStandby is set by "never". Without it a claim gets the standby that another claim of its pod asks for.
	NoStandby   bool
	Failover    FailoverMode
	MaxDataLoss time.Duration
	OnNodeLoss  Action // Wait, Restore or Recreate
	// NodeLossAfter is how long a node may be NotReady. With 0 only a deleted or tainted one is lost.
	NodeLossAfter time.Duration
	OnDrain       Action // Stay, Move or Recreate
	// Problem is a mistake in the settings. Each that has one takes the value that gives up no data.
	Problem error
}

// ProtectionOf reads a class's parameters and a claim's annotations, which override them.
func ProtectionOf(parameters, annotations map[string]string) (p Protection) {
	s := newSettings(parameters, annotations)
	var standby, failover, loss, onLoss, after, onDrain error
	if p.Standby, standby = readSetting(s, standbyKey, -1, parseStandby); p.Standby <= 0 {
		p.Standby, p.NoStandby = 0, p.Standby == 0
	}
	p.Failover, failover = readSetting(s, failoverKey, FailoverFenced, parseFailover)
	p.MaxDataLoss, loss = readSetting(s, maxDataLossKey, 10*min(p.Standby, maxInterval), parseMaxDataLoss)
	if failover != nil || loss != nil {
		p.Failover = FailoverManual
	}
	p.OnNodeLoss, onLoss = readSetting(s, onNodeLossKey, Wait, parseOnNodeLoss)
	if p.NodeLossAfter, after = readSetting(s, nodeLossAfterKey, 0, parseNodeLossAfter); onLoss != nil || after != nil {
		p.OnNodeLoss = Wait
	}
	if p.OnDrain = Stay; p.Standby > 0 {
		p.OnDrain = Move
	}
	if p.OnDrain, onDrain = readSetting(s, onDrainKey, p.OnDrain, parseOnDrain); onDrain != nil {
		p.OnDrain = Stay
	}
	p.Problem = cmp.Or(standby, failover, loss, onLoss, after, onDrain)
	return p
}

func parseWord[Word ~string](allowed ...Word) func(string) (Word, error) {
	return func(text string) (Word, error) {
		if word := Word(strings.ToLower(strings.TrimSpace(text))); slices.Contains(allowed, word) {
			return word, nil
		}
		return "", fmt.Errorf("use %s, %s or %s", allowed[0], allowed[1], allowed[2])
	}
}

var (
	parseRestore    = parseWord(RestoreAuto, RestoreLatest, RestoreNever)
	parseFailover   = parseWord(FailoverManual, FailoverFenced, FailoverAuto)
	parseOnNodeLoss = parseWord(Wait, Restore, Recreate)
	parseOnDrain    = parseWord(Stay, Move, Recreate)
)

func parseStandby(text string) (time.Duration, error) { return atLeastOrNever(text, MinStandby, "1m") }
func parseNodeLossAfter(text string) (time.Duration, error) {
	return atLeastOrNever(text, time.Minute, "10m")
}

func atLeastOrNever(text string, least time.Duration, example string) (time.Duration, error) {
	if strings.EqualFold(strings.TrimSpace(text), never) {
		return 0, nil
	}
	if duration, valid := typedDuration(text); valid && duration >= least {
		return duration, nil
	}
	return 0, fmt.Errorf("use a time of at least %gs with its unit, such as %s, or never", least.Seconds(), example)
}

func parseMaxDataLoss(text string) (time.Duration, error) {
	if duration, valid := typedDuration(text); valid {
		return duration, nil
	}
	return 0, errors.New("use a time with its unit, such as 10m, 2h or 1d")
}

var splitNumber = regexp.MustCompile(`[\d.][\s\pZ]+[\d.]`)

// typedDuration takes either case, and spaces anywhere but inside a number.
func typedDuration(text string) (_ time.Duration, valid bool) {
	duration, valid := parseDuration(strings.ToLower(strings.Join(strings.Fields(text), "")))
	return duration, valid && !splitNumber.MatchString(text)
}
