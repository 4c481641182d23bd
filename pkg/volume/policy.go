package volume

import (
	"cmp"
	"slices"
	"strings"
)

// Plan says when one Keeping runs, and what it keeps.
type Plan struct {
	Schedule Schedule
	Keep     Retention
	// Problem is a mistake in the settings. The rest of the Plan is still safe to follow.
	Problem error
}

// RestoreMode says when a new claim is filled from its last backup.
type RestoreMode string

const (
	RestoreAuto   RestoreMode = "auto" // if that came from another cluster
	RestoreLatest RestoreMode = "latest"
	RestoreNever  RestoreMode = never
)

// Policy is what a class and a claim ask for together.
type Policy struct {
	Backups, Snapshots Plan
	Restore            RestoreMode
	// RestoreProblem is a mistake in the setting. Restore is then what it would be without that.
	RestoreProblem error
}

// Of is the Plan of one Keeping.
func (p Policy) Of(k Keeping) Plan {
	if k == Backups {
		return p.Backups
	}
	return p.Snapshots
}

// Each of these is a class parameter, and after policyPrefix an annotation.
const (
	backupKey       = string(Backups)
	snapshotKey     = string(Snapshots)
	backupKeepKey   = backupKey + "Keep"
	snapshotKeepKey = snapshotKey + "Keep"
	restoreKey      = "restore"

	policyPrefix = DriverName + "/"
)

var (
	defaultBackupKeep   = Retention{[...]int{0, 7, 4, 6, 0}}
	defaultSnapshotKeep = Retention{[...]int{24, 7, 0, 0, 0}}
)

// PolicyOf reads a class's parameters and a claim's annotations, which override them.
func PolicyOf(parameters, annotations map[string]string) Policy {
	s := newSettings(parameters, annotations)

	p := Policy{Snapshots: Plan{Keep: defaultSnapshotKeep}, Backups: Plan{Keep: defaultBackupKeep}}
	s.readPlan(&p.Snapshots, snapshotKey, snapshotKeepKey)
	p.Restore = RestoreNever
	// A mistake in the schedule must not make a claim come up empty on a new cluster.
	if valid := s.readPlan(&p.Backups, backupKey, backupKeepKey); !valid || !p.Backups.Schedule.Never() {
		p.Restore = RestoreAuto
	}
	p.Restore, p.RestoreProblem = readSetting(s, restoreKey, p.Restore, parseRestore)
	return p
}

// IsPolicyAnnotation reports whether PolicyOf or ProtectionOf reads an annotation, if only to find its name wrong.
func IsPolicyAnnotation(key string) bool { return settingMeant(key) != "" }

func settingMeant(key string) string {
	name, ours := strings.CutPrefix(key, policyPrefix)
	if !ours {
		return ""
	}
	for _, known := range [...]string{
		backupKey, snapshotKey, backupKeepKey, snapshotKeepKey, restoreKey,
		standbyKey, failoverKey, maxDataLossKey, onNodeLossKey, nodeLossAfterKey, onDrainKey,
	} {
		if strings.EqualFold(name, known) {
			return known
		}
	}
	for _, k := range Keepings {
		if strings.EqualFold(name, string(k)+"s") {
			return string(k)
		}
	}
	return ""
}

type settings struct {
	parameters, annotations map[string]string
	keys                    []string // of the policy's annotations
}

func newSettings(parameters, annotations map[string]string) settings {
	s := settings{parameters: parameters, annotations: annotations}
	for key := range annotations {
		if IsPolicyAnnotation(key) {
			s.keys = append(s.keys, key)
		}
	}
	slices.Sort(s.keys)
	return s
}

func (s settings) readPlan(plan *Plan, scheduleKey, keepKey string) (validSchedule bool) {
	var scheduleErr, keepErr error
	plan.Schedule, scheduleErr = readSetting(s, scheduleKey, Schedule{}, ParseSchedule)
	if plan.Keep, keepErr = readSetting(s, keepKey, plan.Keep, ParseRetention); keepErr != nil {
		plan.Keep = Retention{} // the class's might remove what the claim meant to keep
	}
	if plan.Problem = cmp.Or(scheduleErr, keepErr); scheduleErr != nil && keepErr != nil {
		plan.Problem = ErrInvalid.Errorf("%w; %w", scheduleErr, keepErr)
	}
	return scheduleErr == nil
}

// readSetting gives the last valid one of the default, the parameter and the annotation, and any mistake in them.
func readSetting[T any](s settings, name string, value T, parse func(string) (T, error)) (_ T, problem error) {
	read := func(kind, key, text string) {
		parsed, err := parse(text)
		if problem = nil; err != nil {
			problem = ErrInvalid.Errorf("%s %s is %q: %w", kind, key, text, err)
			return
		}
		value = parsed
	}
	if text, set := s.parameters[name]; set {
		read("class parameter", name, text)
	}
	var misnamed error
	for _, key := range s.keys {
		switch {
		case key[len(policyPrefix):] == name:
			read("annotation", key, s.annotations[key])
		case settingMeant(key) == name:
			misnamed = ErrInvalid.Errorf("annotation %s is unknown: rename it to %s", key, policyPrefix+name)
		}
	}
	return value, cmp.Or(problem, misnamed)
}
