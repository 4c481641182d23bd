package admin

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
)

// Do makes the call to the driver that uses stateDir.
func (c Call[Request, Answer]) Do(ctx context.Context, stateDir string, request Request) (answer Answer, err error) {
	body, err := json.Marshal(request)
	if err != nil {
		return answer, err
	}
	post, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://node"+c.path, bytes.NewReader(body))
	if err != nil {
		return answer, err
	}
	response, err := transport(stateDir).RoundTrip(post)
	if err != nil {
		return answer, fmt.Errorf("no driver answers in %s (%w): check that it runs, that --state-dir is its own, and that you are root", stateDir, err)
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode != http.StatusOK {
		message, _ := io.ReadAll(response.Body)
		return answer, errors.New(string(bytes.TrimSpace(message)))
	}
	err = json.NewDecoder(response.Body).Decode(&answer)
	return answer, err
}

func transport(stateDir string) *http.Transport {
	return &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (conn net.Conn, err error) {
			err = withSocket(stateDir, func(socket string) (err error) {
				conn, err = new(net.Dialer).DialContext(ctx, "unix", socket)
				return err
			})
			return conn, err
		},
	}
}
