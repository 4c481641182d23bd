// Package stored lets a release rewrite a JSON file without losing the fields that a later release has added to it.
package stored

import (
	"encoding/json"
	"strings"
)

// Object is a JSON object whose values are left as they were written.
type Object map[string]json.RawMessage

// WithUnknown gives fresh with those fields of old that T does not have, at any depth of objects.
// It gives nil if there are none, or if old is no T. Fields go with an object that fresh lacks.
func WithUnknown[T any](old, fresh []byte) Object {
	var decoded T
	if json.Unmarshal(old, &decoded) != nil {
		return nil
	}
	known, err := json.Marshal(&decoded)
	if err != nil {
		return nil
	}
	return merge(old, known, fresh)
}

// merge adds to fresh what old has and known lacks.
func merge(old, known, fresh []byte) Object {
	oldFields, knownFields, merged := parse(old), parse(known), parse(fresh)
	if knownFields == nil || merged == nil {
		return nil
	}
	added := false
	for name, value := range oldFields {
		if !knownFields.has(name) && !merged.has(name) {
			merged[name], added = value, true
		} else if inner := merge(value, knownFields[name], merged[name]); inner != nil {
			merged[name], _ = json.Marshal(inner) // its values have been parsed
			added = true
		}
	}
	if !added {
		return nil
	}
	return merged
}

// parse gives nil for what is no object.
func parse(text []byte) (fields Object) {
	if json.Unmarshal(text, &fields) != nil {
		return nil
	}
	return fields
}

// has ignores case, as decoding does.
func (o Object) has(name string) bool {
	if _, found := o[name]; found {
		return true
	}
	for other := range o {
		if strings.EqualFold(other, name) {
			return true
		}
	}
	return false
}
