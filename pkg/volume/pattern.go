package volume

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"text/template"
)

// ClaimDetails is what CSI does not pass on of a claim, and has to be read from the cluster.
type ClaimDetails struct {
	UID, Class          string
	Labels, Annotations map[string]string
	// ClassAnnotations are those of its StorageClass.
	ClassAnnotations map[string]string
}

type patternData struct {
	PVName string
	PVC    patternClaim
}

// patternClaim is .PVC in a pattern. Its methods ask the cluster only if the pattern uses them.
type patternClaim struct {
	Name, Namespace string
	details         func() (ClaimDetails, error)
}

func (c patternClaim) UID() (string, error) {
	details, err := c.details()
	return details.UID, err
}

func (c patternClaim) Labels() (map[string]string, error) {
	details, err := c.details()
	return details.Labels, err
}

func (c patternClaim) Annotations() (map[string]string, error) {
	details, err := c.details()
	return details.Annotations, err
}

// noValue is what a template prints for a missing key.
const noValue = "<no value>"

type boundedText struct{ strings.Builder }

func (b *boundedText) Write(p []byte) (int, error) {
	if b.Len()+len(p) > maxPathBytes {
		return 0, fmt.Errorf("a path may have at most %d bytes", maxPathBytes)
	}
	return b.Builder.Write(p)
}

// Directory is the Path of a new volume of this class.
func (c Class) Directory(name string, details func() (ClaimDetails, error)) (string, error) {
	c.Claim = cmp.Or(c.StandsFor, c.Claim)
	if c.pattern == nil {
		return DirectoryName(name, c.Claim), nil
	}
	if c.Claim == (Claim{}) && strings.Contains(c.Parameters["pathPattern"], ".PVC") {
		return "", ErrInvalid.Errorf("pathPattern needs the claim's name: " +
			"run the provisioner with --extra-create-metadata")
	}
	details = sync.OnceValues(details)
	raw, err := c.expand(patternData{name, patternClaim{c.Claim.Name, c.Claim.Namespace, details}})
	if errors.Is(err, ErrOffline) {
		return "", err
	}
	if err != nil {
		return "", ErrInvalid.Errorf("pathPattern fails for this claim: %s. Give the claim what it needs, "+
			"or mend the pattern", err.Error())
	}
	elements := slices.DeleteFunc(strings.Split(raw, "/"), func(element string) bool {
		return element == "" || element == "."
	})
	v := Volume{Path: strings.Join(elements, "/")}
	if v.Path == "" {
		return "", ErrInvalid.Errorf("pathPattern gives %q, which is the disk itself: make it name a directory", raw)
	}
	if err := v.CheckPath(); err != nil {
		return "", ErrInvalid.Errorf("pathPattern: %w", err)
	}
	return v.Path, c.checkPrefix(raw, details)
}

// expand gives what local-path would, so a pattern can test for a label or annotation and fall back. It refuses two
// results that would mix claims' data: one with "<no value>", and one outside the claim's own folder that ends in
// an index of a missing key. That would be the parent of other claims' directories.
func (c Class) expand(data patternData) (string, error) {
	raw, err := execute(c.pattern, data)
	lastNameMissing := strings.HasSuffix(raw, "/") && !strings.HasPrefix(raw, c.Claim.String()+"/") &&
		endsInIndex.MatchString(c.Parameters["pathPattern"])
	if err != nil || !lastNameMissing && !strings.Contains(raw, noValue) {
		return raw, err
	}
	// A strict run names the key.
	strict, err := c.pattern.Clone()
	if err != nil {
		return "", err
	}
	return execute(strict.Option("missingkey=error").Funcs(template.FuncMap{"index": strictIndex}), data)
}

var endsInIndex = regexp.MustCompile(`{{-?\s*index [^{}|]*}}[/\s]*$`)

func strictIndex(values map[string]string, key string) (string, error) {
	value, found := values[key]
	if !found {
		return "", fmt.Errorf("map has no entry for key %q", key)
	}
	return value, nil
}

func execute(pattern *template.Template, data patternData) (string, error) {
	var text boundedText
	err := pattern.Execute(&text, data)
	return strings.TrimSpace(text.String()), err
}

// checkPrefix keeps one claim's author out of the directories of other claims.
func (c Class) checkPrefix(raw string, details func() (ClaimDetails, error)) error {
	prefix := c.Claim.String() + "/"
	if c.unsafePattern || (c.Claim != (Claim{}) && strings.HasPrefix(raw, prefix)) {
		return nil
	}
	if _, stated := c.Parameters[unsafePatternKey]; !stated {
		found, err := details()
		if errors.Is(err, ErrOffline) {
			return err
		}
		if text, annotated := found.ClassAnnotations[unsafePatternKey]; annotated {
			var allowed bool
			if err := parseBool(&allowed, text); err != nil {
				return ErrInvalid.Errorf("class annotation %s is %q: %w", unsafePatternKey, text, err)
			} else if allowed {
				return nil
			}
		}
	}
	return ErrInvalid.Errorf(`pathPattern gives %q, which does not begin with %q: begin it with `+
		`"{{ .PVC.Namespace }}/{{ .PVC.Name }}/", or set %s: "true"`, raw, prefix, unsafePatternKey)
}
