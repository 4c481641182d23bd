package volume

import (
	"errors"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"
)

// The provisioner reserves this prefix, and uses it to say which claim a call is for.
const (
	sidecarPrefix     = "csi.storage.k8s.io/"
	claimNameKey      = sidecarPrefix + "pvc/name"
	claimNamespaceKey = sidecarPrefix + "pvc/namespace"
)

// Class is what a StorageClass's parameters ask for.
type Class struct {
	NodePath string
	Root     Root

	// Parameters are the class's own, as written. Claim is what the provisioner added to them.
	Parameters map[string]string
	Claim      Claim
}

// Each reader's error completes the sentence `parameter NAME is "VALUE": `.
var classParameters = map[string]func(*Class, string) error{
	"sizeLimit": func(_ *Class, text string) error {
		if text != "soft" {
			return errors.New("use soft")
		}
		return nil
	},
	"nodePath": func(c *Class, text string) error {
		if !path.IsAbs(text) {
			return errors.New("use the absolute path of one of the node's disks")
		}
		c.NodePath = path.Clean(text)
		return nil
	},
	"mode": func(c *Class, text string) error {
		mode, err := strconv.ParseUint(strings.TrimPrefix(text, "0o"), 8, 12)
		if err != nil {
			return errors.New(`use octal permissions, such as "0770"`)
		}
		c.Root.Mode = uint32(mode)
		return nil
	},
	"uid": func(c *Class, text string) error { return readOwner(&c.Root.UID, text) },
	"gid": func(c *Class, text string) error { return readOwner(&c.Root.GID, text) },
}

// ParseClass reads the parameters of a CSI call. It refuses any that it does not know.
func ParseClass(parameters map[string]string) (Class, error) {
	class := Class{
		Root:  Root{Mode: 0o777},
		Claim: Claim{Namespace: parameters[claimNamespaceKey], Name: parameters[claimNameKey]},
	}
	if !isPathElement(class.Claim.Namespace + class.Claim.Name) {
		return Class{}, ErrInvalid.Errorf("claim %q is not allowed: use names with no slash or control character", class.Claim)
	}
	for _, name := range slices.Sorted(maps.Keys(parameters)) {
		if strings.HasPrefix(name, sidecarPrefix) {
			continue
		}
		read, known := classParameters[name]
		if !known {
			return Class{}, ErrInvalid.Errorf("unknown class parameter %q: the valid ones are %s",
				name, strings.Join(slices.Sorted(maps.Keys(classParameters)), ", "))
		}
		if err := read(&class, strings.TrimSpace(parameters[name])); err != nil {
			return Class{}, ErrInvalid.Errorf("class parameter %s is %q: %w", name, parameters[name], err)
		}
		if class.Parameters == nil {
			class.Parameters = map[string]string{}
		}
		class.Parameters[name] = parameters[name]
	}
	return class, nil
}

func readOwner(owner **int, text string) error {
	number, err := strconv.ParseUint(text, 10, 31)
	if err != nil {
		return errors.New("use a number from 0 to 2147483647")
	}
	*owner = new(int(number))
	return nil
}
