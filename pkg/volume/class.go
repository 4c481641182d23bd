package volume

import (
	"maps"
	"slices"
	"strings"
	"text/template"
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
	Hard        bool
	Backend     Backend // empty is an image, unless PreferQuota is set
	FSType      string
	Block       bool
	NodePath    string
	ConfigEntry string // in config.json's storageClassConfigs
	Reuse       bool
	Root        Root
	KeepSeconds int64
	// PreferQuota is no parameter. It is set for a copy of a volume that HasDefaultQuota.
	PreferQuota bool

	pattern                *template.Template
	unsafePattern, archive bool

	// Parameters are the class's own, as written. Claim is what the provisioner added to them.
	Parameters map[string]string
	Claim      Claim
	// StandsFor, if set, is the claim that will get the volume once Claim has filled it. The directory is named for it.
	StandsFor Claim
}

// ParseClass reads the parameters of a CSI call. It refuses any that it does not know.
func ParseClass(parameters map[string]string) (Class, error) {
	class := Class{
		Root:  Root{Mode: 0o777},
		Claim: Claim{Namespace: parameters[claimNamespaceKey], Name: parameters[claimNameKey]},
	}
	if err := class.Claim.Check(); err != nil {
		return Class{}, err
	}
	for _, name := range slices.Sorted(maps.Keys(parameters)) {
		if strings.HasPrefix(name, sidecarPrefix) {
			continue
		}
		if instead := unsupportedParameters[name]; instead != "" {
			return Class{}, ErrInvalid.Errorf("class parameter %s is not supported: %s", name, instead)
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
	switch {
	case class.Backend != "" && !class.Hard:
		return Class{}, ErrInvalid.Errorf("class parameter backend says how a hard size is kept: " +
			"add sizeLimit: hard, or remove it")
	case class.Reuse && class.Hard:
		return Class{}, ErrInvalid.Errorf("an existing directory cannot get a hard size: " +
			"remove class parameter reuseDirectory or sizeLimit")
	case class.archive && class.KeepSeconds > 0:
		return Class{}, ErrInvalid.Errorf("class parameters archiveOnDelete and keepDeletedFor disagree: keep one")
	case class.archive:
		class.KeepSeconds = Forever
	}
	return class.WithAccess(false, parameters[fsTypeKey])
}

// WithAccess adds what a claim's volume mode and filesystem type ask for.
// A raw block volume is an image, and so has a hard size in any class.
func (c Class) WithAccess(block bool, fsType string) (Class, error) {
	switch {
	case block && c.Backend == Quota:
		return Class{}, ErrInvalid.Errorf("a quota cannot be a raw device: use volumeMode: Filesystem, " +
			"or a class without backend: quota")
	case block:
		c.Hard, c.Block, c.Backend, c.FSType, c.Reuse = true, true, Image, "", false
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

// HasDefaultQuota reports whether a volume, or a snapshot's source, has a quota although its class names no backend.
// Its copies keep one where they can, since an image of the same size holds fewer bytes and fewer files.
func (v *Volume) HasDefaultQuota() bool { return v.Project != 0 && v.Parameters["backend"] == "" }
