package config

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strings"
)

// shape says what keys an object may have, in lower case, and the shapes of their values or their lists' items.
type shape map[string]shape

const anyKey = "*"

var (
	nodeShape  = shape{"node": nil, "paths": nil}
	classShape = shape{"nodepathmap": nodeShape, "sharedfilesystempath": nil}
	fileShape  = shape{
		"nodepathmap": nodeShape, "sharedfilesystempath": nil, "storageclassconfigs": {anyKey: classShape},
		"setupcommand": nil, "teardowncommand": nil, "cmdtimeoutseconds": nil, "memorydisks": nil,
	}
)

// checkKeys finds what decoding valid JSON passes over in silence: keys that mean nothing, and keys given twice.
func checkKeys(text []byte) (warnings []string, err error) {
	checker := keyChecker{decoder: json.NewDecoder(bytes.NewReader(text))}
	err = checker.value(fileShape)
	return checker.warnings, err
}

type keyChecker struct {
	decoder  *json.Decoder
	warnings []string
}

func (c *keyChecker) value(want shape) error {
	if want == nil {
		return c.decoder.Decode(new(json.RawMessage))
	}
	opening, err := c.decoder.Token()
	if _, nested := opening.(json.Delim); err != nil || !nested {
		return err
	}
	for seen := map[string]bool{}; c.decoder.More(); {
		inner := want
		if opening == json.Delim('{') {
			if inner, err = c.key(want, seen); err != nil {
				return err
			}
		}
		if err := c.value(inner); err != nil {
			return err
		}
	}
	_, err = c.decoder.Token()
	return err
}

func (c *keyChecker) key(want shape, seen map[string]bool) (shape, error) {
	token, err := c.decoder.Token()
	if err != nil {
		return nil, err
	}
	key := fmt.Sprint(token)
	folded := strings.ToLower(key)
	inner, known := want[folded]
	switch {
	case want[anyKey] != nil:
		inner = want[anyKey]
	case !known:
		c.warnings = append(c.warnings, fmt.Sprintf("unknown key %.60q is ignored", key))
		return nil, nil
	}
	if seen[folded] {
		return nil, fmt.Errorf("key %q is given twice: keep one", key)
	}
	seen[folded] = true
	return inner, nil
}
