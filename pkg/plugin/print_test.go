package plugin

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"

	"sigs.k8s.io/yaml"
)

const hostile = "a\x1b[2J\u009b1m\r\nb\tc\u202ed\x7fé"

func TestTextStaysPlain(t *testing.T) {
	var out bytes.Buffer
	a := &app{out: &out, errOut: &out}
	a.say("%s", hostile+"\xff")
	a.note("%s", hostile)
	a.table([]string{"NAME", "", "+WIDE", "EMPTY"}, [][]string{{hostile, "hidden", "hidden", ""}})

	const spelt = `a\x1b[2J\u009b1m\r\nb\tc\u202ed\x7fé`
	want := spelt + `\xff` + "\n" + spelt + "\nNAME" + strings.Repeat(" ", 35) + "EMPTY\n" + spelt + "   -\n"
	if out.String() != want {
		t.Fatalf("got\n%s\nwant\n%s", &out, want)
	}
}

func TestStructuredOutputIsPlainAndExact(t *testing.T) {
	for output, decode := range map[format]func([]byte, any) error{
		"json": json.Unmarshal,
		"yaml": func(data []byte, into any) error { return yaml.Unmarshal(data, into) },
	} {
		var out bytes.Buffer
		if err := (&app{out: &out, output: output}).print([]string{hostile}, nil); err != nil {
			t.Fatal(err)
		}
		if strings.ContainsFunc(out.String(), func(r rune) bool { return r != '\n' && isControl(r) }) {
			t.Errorf("%s carries a control code: %q", output, &out)
		}
		var back []string
		if err := decode(out.Bytes(), &back); err != nil || len(back) != 1 || back[0] != hostile {
			t.Errorf("%s decodes to %q, %v", output, back, err)
		}
	}
}

func TestBar(t *testing.T) {
	for _, c := range []struct {
		used, size int64
		want       string
	}{{0, 100, "[..........] 0%"}, {42, 100, "[####......] 42%"}, {500, 100, "[##########] 500%"}, {1, 0, ""}} {
		if got := bar(c.used, c.size); got != c.want {
			t.Errorf("%d of %d: got %q, want %q", c.used, c.size, got, c.want)
		}
	}
}
