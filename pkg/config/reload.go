package config

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"k8s.io/klog/v2"
)

const pollInterval = time.Second

// Reloader applies successive versions of config.json. A bad version leaves the last good one in force.
type Reloader struct {
	// Source names the file in messages.
	Source string
	// Apply puts a good version in force. It gets the text too, to keep.
	Apply func(config *Config, text []byte)
	// Report, if set, is called once for each version that is bad or has warnings.
	Report func(problem string)

	seen []byte
}

// Load takes the present version. It does nothing if that is the same as the last.
func (r *Reloader) Load(text []byte) error {
	if r.seen != nil && bytes.Equal(text, r.seen) {
		return nil
	}
	r.seen = append([]byte{}, text...)
	config, warnings, err := Parse(text)
	if err != nil {
		err = fmt.Errorf("%s is not used: %w", r.Source, err)
		r.report(err.Error())
		return err
	}
	r.Apply(config, text)
	klog.InfoS("Loaded the configuration", "source", r.Source)
	if len(warnings) > 0 {
		r.report(r.Source + " is in use, but: " + strings.Join(warnings[:min(len(warnings), 5)], "; "))
	}
	return nil
}

// Reset forgets the last version, for a source that has gone.
func (r *Reloader) Reset() { r.seen = nil }

func (r *Reloader) report(problem string) {
	klog.ErrorS(nil, "Problem in the configuration", "problem", problem)
	if r.Report != nil {
		r.Report(problem)
	}
}

// ReadFile reads a config.json, or enough of an oversized one for Parse to refuse it.
func ReadFile(name string) ([]byte, error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, MaxBytes+1))
}

// PollFile offers a file's content until ctx ends. Polling works however the file is replaced.
func (r *Reloader) PollFile(ctx context.Context, name string) {
	ticker := time.NewTicker(pollInterval)
	defer ticker.Stop()
	for readable := true; ; {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		text, err := ReadFile(name)
		if err == nil {
			_ = r.Load(text) // it reports
		} else if readable {
			r.report(err.Error())
		}
		readable = err == nil
	}
}
