package admin

import (
	"bytes"
	"cmp"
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
	response, err := post(ctx, stateDir, c.path, bytes.NewReader(body))
	if err != nil {
		return answer, err
	}
	defer response.Body.Close()
	err = json.NewDecoder(response.Body).Decode(&answer)
	return answer, err
}

// post gives a response only if the driver did not refuse.
func post(ctx context.Context, stateDir, path string, body io.Reader) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://node"+path, body)
	if err != nil {
		return nil, err
	}
	response, err := transport(stateDir).RoundTrip(request)
	if err != nil {
		return nil, cmp.Or(context.Cause(ctx),
			fmt.Errorf("no driver answers in %s (%w): check that it runs, that --state-dir is its own, "+
				"and that you are root", stateDir, err))
	}
	if response.StatusCode != http.StatusOK {
		defer response.Body.Close()
		message, _ := io.ReadAll(response.Body)
		return nil, errors.New(string(bytes.TrimSpace(message)))
	}
	return response, nil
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
