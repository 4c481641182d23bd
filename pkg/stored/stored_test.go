package stored

import (
	"encoding/json"
	"testing"
)

type record struct {
	Size   int               `json:"size,omitempty"`
	Labels map[string]string `json:"labels,omitempty"`
	Inner  *record           `json:"inner,omitempty"`
}

func TestWithUnknown(t *testing.T) {
	for _, c := range []struct{ name, old, fresh, want string }{
		{"nothing unknown", `{"size":1}`, `{"size":2}`, `null`},
		{"a cleared field", `{"size":1,"x":[1]}`, `{}`, `{"x":[1]}`},
		{"a removed label", `{"labels":{"a":"1","b":"2"}}`, `{"labels":{"a":"1"}}`, `null`},
		{"a nested field", `{"inner":{"size":1,"x":null}}`, `{"inner":{"size":2}}`, `{"inner":{"size":2,"x":null}}`},
		{"a removed object", `{"inner":{"x":1}}`, `{}`, `null`},
		{"another spelling", `{"Size":1}`, `{}`, `null`},
		{"a zero that was spelt out", `{"size":0}`, `{"size":2}`, `null`},
		{"damage", `{"x":`, `{}`, `null`},
	} {
		if got, err := json.Marshal(WithUnknown[record]([]byte(c.old), []byte(c.fresh))); err != nil ||
			string(got) != c.want {
			t.Errorf("%s: got %s (%v), want %s", c.name, got, err, c.want)
		}
	}
}
