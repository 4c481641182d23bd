package volume

import (
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"
)

// The provisioner reserves this prefix, and uses it to say which claim a call is for.
const (
	sidecarPrefix     = "csi.storage.k8s.io/"
	fsTypeKey         = sidecarPrefix + "fstype"
	claimNameKey      = sidecarPrefix + "pvc/name"
	claimNamespaceKey = sidecarPrefix + "pvc/namespace"
)

// Class is what a StorageClass's parameters ask for.
type Class struct {
	Hard     bool
	Backend  Backend // empty leaves the choice to the disk
	FSType   string
	Block    bool
	NodePath string
	Root     Root

	// Parameters are the class's own, as written. Claim is what the provisioner added to them.
	Parameters map[string]string
	Claim      Claim
}

// Each reader's error completes the sentence `parameter NAME is "VALUE": `.
var classParameters = map[string]func(*Class, string) error{
	"sizeLimit": func(c *Class, text string) error {
		c.Hard = text == "hard"
		return oneOf(text, "soft", "hard")
	},
	"backend": func(c *Class, text string) error {
		c.Backend = Backend(text)
		return oneOf(c.Backend, Quota, Image)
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
		read, known := classParameters[strings.Replace(name, "fsType", "fstype", 1)] // the provisioner takes either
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
	if class.Backend != "" && !class.Hard {
		return Class{}, ErrInvalid.Errorf("class parameter backend says how a hard size is kept: add sizeLimit: hard, or remove it")
	}
	return class.WithAccess(false, parameters[fsTypeKey])
}

// WithAccess adds what a claim's volume mode and filesystem type ask for.
// A raw block volume is an image, and so has a hard size in any class.
func (c Class) WithAccess(block bool, fsType string) (Class, error) {
	switch {
	case block && c.Backend == Quota:
		return Class{}, ErrInvalid.Errorf("a quota cannot be a raw device: use volumeMode: Filesystem, or a class without backend: quota")
	case block:
		c.Hard, c.Block, c.Backend, c.FSType = true, true, Image, ""
	case !c.Hard:
		c.FSType = "" // a directory has its disk's
	case fsType != "":
		if c.FSType != "" && c.FSType != fsType {
			return Class{}, ErrInvalid.Errorf("fstype is given as both %q and %q: keep one", c.FSType, fsType)
		}
		if err := classParameters["fstype"](&c, fsType); err != nil {
			return Class{}, ErrInvalid.Errorf("fstype is %q: %w", fsType, err)
		}
	}
	return c, nil
}

func oneOf[Text ~string](text Text, first, second Text) error {
	if text != first && text != second {
		return fmt.Errorf("use %s or %s", first, second)
	}
	return nil
}

func readOwner(owner **int, text string) error {
	number, err := strconv.ParseUint(text, 10, 31)
	if err != nil {
		return errors.New("use a number from 0 to 2147483647")
	}
	*owner = new(int(number))
	return nil
}
