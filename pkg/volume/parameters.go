package volume

import (
	"errors"
	"math"
	"path"
	"slices"
	"strconv"
	"strings"
	"text/template"
)

const unsafePatternKey = "allowUnsafePathPattern"

// classParameters has a parser for each parameter. Its error completes the sentence `parameter NAME is "VALUE": `.
var classParameters = map[string]func(*Class, string) error{
	"sizeLimit": func(c *Class, text string) error {
		c.Hard = text == "hard"
		return oneOf(text, "soft", "hard")
	},
	"backend": func(c *Class, text string) error {
		c.Backend = Backend(text)
		return oneOf(text, string(Quota), string(Image))
	},
	"fstype": func(c *Class, text string) error {
		c.FSType = text
		return oneOf(text, "ext4", "xfs")
	},
	"nodePath": func(c *Class, text string) error {
		if !path.IsAbs(text) {
			return errors.New("use the absolute path of one of the node's disks")
		}
		c.NodePath = path.Clean(text)
		return nil
	},
	"storageClassConfig": func(c *Class, text string) error {
		if text == "" {
			return errors.New("name an entry of storageClassConfigs, or remove it")
		}
		c.ConfigEntry = text
		return nil
	},
	"pathPattern": func(c *Class, text string) (err error) {
		if text != "" {
			c.pattern, err = template.New("pathPattern").Parse(text)
		}
		return err
	},
	unsafePatternKey: func(c *Class, text string) error { return parseBool(&c.unsafePattern, text) },
	"reuseDirectory": func(c *Class, text string) error { return parseBool(&c.Reuse, text) },
	"mode": func(c *Class, text string) error {
		mode, err := strconv.ParseUint(strings.TrimPrefix(text, "0o"), 8, 12)
		if err != nil {
			return errors.New(`use octal permissions, such as "0770"`)
		}
		c.Root.Mode = uint32(mode)
		return nil
	},
	"uid":             func(c *Class, text string) error { return parseOwner(&c.Root.UID, text) },
	"gid":             func(c *Class, text string) error { return parseOwner(&c.Root.GID, text) },
	"keepDeletedFor":  parseKeep,
	maxPauseKey:       func(_ *Class, text string) error { _, err := parseMaxPause(text); return err },
	"archiveOnDelete": func(c *Class, text string) error { return parseBool(&c.archive, text) },
	backupKey:         checkWith(ParseSchedule),
	snapshotKey:       checkWith(ParseSchedule),
	backupKeepKey:     checkWith(ParseRetention),
	snapshotKeepKey:   checkWith(ParseRetention),
	restoreKey:        checkWith(parseRestore),
	standbyKey:        checkWith(parseStandby),
	failoverKey:       checkWith(parseFailover),
	maxDataLossKey:    checkWith(parseMaxDataLoss),
	onNodeLossKey:     checkWith(parseOnNodeLoss),
	nodeLossAfterKey:  checkWith(parseNodeLossAfter),
	onDrainKey:        checkWith(parseOnDrain),
}

// checkWith is for a parameter that is read later, from Parameters.
func checkWith[T any](parse func(string) (T, error)) func(*Class, string) error {
	return func(_ *Class, text string) error { _, err := parse(text); return err }
}

// These are local-path's, and get a better answer than "unknown".
var unsupportedParameters = map[string]string{
	"nodeAffinityKey": "volumes use " + TopologyKey,
	"userPattern":     "use uid",
	"groupPattern":    "use gid",
	"permPattern":     "use mode",
}

func oneOf(text string, allowed ...string) error {
	if !slices.Contains(allowed, text) {
		return errors.New("use " + strings.Join(allowed, " or "))
	}
	return nil
}

func parseBool(value *bool, text string) (err error) {
	if *value, err = strconv.ParseBool(text); err != nil {
		return errors.New(`use "true" or "false"`)
	}
	return nil
}

func parseOwner(owner **int, text string) error {
	number, err := strconv.ParseUint(text, 10, 31)
	if err != nil {
		return errors.New("use a number from 0 to 2147483647")
	}
	*owner = new(int(number))
	return nil
}

func parseKeep(c *Class, text string) error {
	if keep, valid := parseDuration(text); valid && keep < longest && !strings.Contains(text, "w") {
		c.KeepSeconds = int64(math.Ceil(keep.Seconds()))
		return nil
	}
	return errors.New("use a time in days, hours, minutes or seconds, such as 7d, 24h or 1h30m")
}
