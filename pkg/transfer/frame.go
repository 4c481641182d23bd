package transfer

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"unicode"

	"github.com/localpath-csi/localpath-csi/pkg/volume"
)

// maxFrame leaves room for a record with the 256 KiB of parameters that a class may have.
const maxFrame = 512 << 10

// A frame is a welcome, a request or an answer. On the wire it is its length in four bytes, and then JSON.
type frame struct {
	Kind    string          `json:"kind,omitempty"` // of a request
	Body    json.RawMessage `json:"body,omitempty"`
	Failure *failure        `json:"failure,omitempty"`
}

type failure struct {
	Kind   volume.Kind `json:"kind,omitempty"`
	Reason string      `json:"reason"`
}

func failed(err error) frame {
	kind, _ := errors.AsType[volume.Kind](err)
	if errors.Is(err, volume.ErrOffline) {
		kind = volume.ErrOffline // as for gRPC, it outranks the kinds that it caused
	}
	return frame{Failure: &failure{Kind: kind, Reason: fmt.Sprintf("%.4000s", err)}}
}

// err gives nil for a frame that is no failure.
func (f frame) err() error {
	if f.Failure == nil {
		return nil
	}
	reason := strings.Join(strings.FieldsFunc(f.Failure.Reason, func(r rune) bool { return !unicode.IsPrint(r) }), " ")
	if f.Failure.Kind == "" {
		return errors.New(reason)
	}
	return f.Failure.Kind.Errorf("%s", reason)
}

func (f frame) encode() ([]byte, error) {
	text, err := json.Marshal(f)
	if err != nil {
		return nil, err
	}
	if len(text) > maxFrame {
		return nil, tooLarge(int64(len(text)))
	}
	return append(binary.BigEndian.AppendUint32(nil, uint32(len(text))), text...), nil
}

func (f frame) write(to io.Writer) error {
	data, err := f.encode()
	if err == nil {
		_, err = to.Write(data)
	}
	return err
}

// readFrame reads nothing past the frame, since a stream may follow it.
func readFrame(from io.Reader) (f frame, err error) {
	var length uint32
	if err := binary.Read(from, binary.BigEndian, &length); err != nil {
		return f, err
	}
	if length > maxFrame {
		return f, tooLarge(int64(length))
	}
	text := make([]byte, length)
	if _, err := io.ReadFull(from, text); err != nil {
		return f, err
	}
	if err := json.Unmarshal(text, &f); err != nil {
		return frame{}, volume.ErrInvalid.Errorf("a message between nodes is garbled: %w", err)
	}
	return f, nil
}

func tooLarge(bytes int64) error {
	return volume.ErrInvalid.Errorf("a message between nodes has %d bytes, and the limit is %d", bytes, maxFrame)
}
