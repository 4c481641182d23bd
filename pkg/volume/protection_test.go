package volume

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"
)

// annotated reads settings written as NAME=VALUE.
func annotated(class map[string]string, settings ...string) Protection {
	annotations := map[string]string{}
	for _, setting := range settings {
		name, value, _ := strings.Cut(setting, "=")
		annotations[policyPrefix+name] = value
	}
	return ProtectionOf(class, annotations)
}

func TestProtectionsDefaultsAndOverrides(t *testing.T) {
	class := map[string]string{"standby": "1m", "failover": "auto"}
	for name, c := range map[string]struct{ got, want Protection }{
		"nothing": {annotated(nil), Protection{Failover: FailoverFenced, OnNodeLoss: Wait, OnDrain: Stay}},
		"the class": {annotated(class), Protection{
			Standby: time.Minute, Failover: FailoverAuto, MaxDataLoss: 10 * time.Minute, OnNodeLoss: Wait,
			OnDrain: Move,
		}},
		"never": {
			annotated(class, "standby= Never\r\n"),
			Protection{NoStandby: true, Failover: FailoverAuto, OnNodeLoss: Wait, OnDrain: Stay},
		},
		"all": {
			annotated(class, "standby=30s", "failover=Manual", "maxDataLoss=0", "onNodeLoss=RESTORE ",
				"nodeLossAfter=1h", "onDrain=\trecreate\n"),
			Protection{
				Standby: 30 * time.Second, Failover: FailoverManual, OnNodeLoss: Restore, NodeLossAfter: time.Hour,
				OnDrain: Recreate,
			},
		},
	} {
		if c.got != c.want {
			t.Errorf("%s: got %+v, want %+v", name, c.got, c.want)
		}
	}
}

func TestAStandbysAgeAsPeopleTypeIt(t *testing.T) {
	for text, want := range map[string]time.Duration{
		"5s": 5 * time.Second, "90S": 90 * time.Second, " 1m\n": time.Minute, "1 m": time.Minute,
		"1\u00a0m": time.Minute, "1h 30m": 90 * time.Minute, "1.5h": 90 * time.Minute, "05m": 5 * time.Minute,
		"1d12h": 36 * time.Hour, "1w": 7 * day, "999999999w": longest,
	} {
		if p := annotated(nil, "standby="+text); p.Standby != want || p.Problem != nil || p.MaxDataLoss <= 0 {
			t.Errorf("%q: got %+v", text, p)
		}
	}
	for _, text := range []string{
		"", "60", "0", "4s", "500ms", "-1m", "1,5h", "1 5m", "1\u00a05m", "1.5d", "1min", "5 minutes",
		"00:05:00", "PT1M", `"1m"`, "true", "off", "@hourly",
	} {
		p := annotated(map[string]string{"standby": "2m"}, "standby="+text)
		want := fmt.Sprintf("localpath.csi/standby is %q: use a time of at least 5s", text)
		if p.Standby != 2*time.Minute || !errors.Is(p.Problem, ErrInvalid) ||
			!strings.Contains(p.Problem.Error(), want) {
			t.Errorf("%q: got %+v", text, p)
		}
	}
}

func TestAMistakeInProtectionGivesUpNoData(t *testing.T) {
	class := map[string]string{"standby": "1m", "failover": "auto", "onNodeLoss": "recreate", "onDrain": "recreate"}
	manual := func(p Protection) bool { return p.Failover == FailoverManual }
	waits := func(p Protection) bool { return p.OnNodeLoss == Wait }
	stays := func(p Protection) bool { return p.OnDrain == Stay }
	for setting, safe := range map[string]func(Protection) bool{
		"failover=false": manual, "failover=": manual, "Failover=manual": manual, "maxDataLoss=10": manual,
		"maxdataloss=1m": manual, "onNodeLoss=keep": waits, "onnodeloss=wait": waits, "nodeLossAfter=30s": waits,
		"nodeLossAfter=2 days": waits, "onDrain=migrate": stays, "ondrain=move": stays,
	} {
		name, _, _ := strings.Cut(setting, "=")
		if p := annotated(class, setting); !safe(p) || !strings.Contains(fmt.Sprint(p.Problem), policyPrefix+name) {
			t.Errorf("%s: got %+v", setting, p)
		}
	}
}
