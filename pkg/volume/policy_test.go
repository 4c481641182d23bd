package volume

import (
	"errors"
	"fmt"
	"strings"
	"testing"
)

func pairs(prefix, text string) map[string]string {
	all := map[string]string{}
	for pair := range strings.FieldsSeq(text) {
		name, value, _ := strings.Cut(pair, "=")
		all[prefix+name] = value
	}
	return all
}

func TestAnnotationsOverrideTheClass(t *testing.T) {
	const snapshots = " never [24h,7d] "
	for _, c := range []struct{ class, claim, want, problem string }{
		{"", "", "never [7d,4w,6m]" + snapshots + "never", ""},
		{"backup=@daily", "start-empty=true", "@daily [7d,4w,6m]" + snapshots + "auto", ""},
		{"backup=@daily backupKeep=3d", "backup=6h restore=Latest", "6h [3d]" + snapshots + "latest", ""},
		{"backup=@daily", "backup=never", "never [7d,4w,6m]" + snapshots + "never", ""},
		{"snapshot=@hourly restore=auto", "snapshotKeep=2h", "never [7d,4w,6m] @hourly [2h] auto", ""},
		{"backup=@daily", "backup=hourly", "@daily [7d,4w,6m]" + snapshots + "auto",
			`backup: annotation localpath.csi/backup is "hourly": the @ is missing`},
		{"", "backup=true", "never [7d,4w,6m]" + snapshots + "auto", "backup: annotation"},
		{"", "backups=@daily", "never [7d,4w,6m]" + snapshots + "auto", "rename it to localpath.csi/backup"},
		{"backup=1d backupKeep=3d", "backupKeep=30", "1d []" + snapshots + "auto", "backup: annotation"},
		{"backup=1d", "backupkeep=30d", "1d []" + snapshots + "auto", "rename it to localpath.csi/backupKeep"},
		{"", "snapshot=x snapshotKeep=y", "never [7d,4w,6m] never [] never", "; annotation localpath.csi/snapshotKeep"},
		{"", "Snapshots=1h", "never [7d,4w,6m]" + snapshots + "never", "snapshot: annotation localpath.csi/Snapshots"},
		{"backup=1d", "restore=yes", "1d [7d,4w,6m]" + snapshots + "auto", "restore: annotation"},
		{"", "Restore=latest", "never [7d,4w,6m]" + snapshots + "never", "restore: annotation"},
	} {
		annotations := pairs("localpath.csi/", c.claim)
		p := PolicyOf(pairs("", c.class), annotations)
		var got, problems string
		for _, k := range Keepings {
			got += fmt.Sprintf("%s [%s] ", p.Of(k).Schedule, p.Of(k).Keep)
			if err := p.Of(k).Problem; err != nil {
				problems += fmt.Sprintf("%s: %v", k, err)
			}
		}
		if p.RestoreProblem != nil {
			problems += "restore: " + p.RestoreProblem.Error()
		}
		got += string(p.Restore)
		if got != c.want || !strings.Contains(problems, c.problem) || c.problem == "" && problems != "" {
			t.Errorf("%q and %q: got %q and %q", c.class, c.claim, got, problems)
		}
		for key := range annotations {
			if IsPolicyAnnotation(key) == (key == StartEmpty) {
				t.Errorf("IsPolicyAnnotation is wrong about %s", key)
			}
		}
	}
}

func TestNoPolicyAllocatesNothing(t *testing.T) {
	class, claim := pairs("", "sizeLimit=hard"), pairs("", "a/backup=c localpath.csi/start-empty=true")
	if allocations := testing.AllocsPerRun(10, func() { PolicyOf(class, claim) }); allocations > 0 {
		t.Errorf("%v allocations", allocations)
	}
}

func TestAClassChecksItsPolicy(t *testing.T) {
	good := pairs("", "backup=@daily snapshot=1h backupKeep=7d snapshotKeep=2h restore=never")
	if class, err := ParseClass(good); err != nil || len(class.Parameters) != len(good) {
		t.Fatalf("got %v: %v", class.Parameters, err)
	}
	for name := range good {
		_, err := ParseClass(map[string]string{name: "7"})
		if !errors.Is(err, ErrInvalid) || !strings.Contains(err.Error(), name+` is "7": `) {
			t.Errorf("%s: %v", name, err)
		}
	}
}
