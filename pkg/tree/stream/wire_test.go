package stream

import (
	"bytes"
	"encoding/binary"
	"testing"

	"pgregory.net/rapid"

	"github.com/localpath-csi/localpath-csi/tests/testenv"
)

// Every release has sent and stored headers as encoding/binary lays them out.
func TestAHeaderIsItsFieldsInOrder(t *testing.T) {
	testenv.SeedProperties(100)
	rapid.Check(t, func(r *rapid.T) {
		h := rapid.Make[header]().Draw(r, "header")
		want, err := binary.Append(nil, binary.LittleEndian, &h)
		if err != nil || len(want) != headerBytes || !bytes.Equal(h.appendTo(nil), want) || decodeHeader(want) != h {
			r.Fatalf("%+v is %x, not %x: %v", decodeHeader(want), h.appendTo(nil), want, err)
		}
	})
}
