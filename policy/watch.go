package policy

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"time"

	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

const (
	// Reading by path follows renames and symlink swaps alike, on any file system.
	pollInterval = 250 * time.Millisecond
	// settlePolls is how many more reads must agree before a change counts. The
	// first half of a file that is being written can be a valid policy.
	settlePolls = 3
)

// Watch passes the policy file at path to apply, which is usually a limiter's
// Update. If that first load fails, Watch returns the error and does no more.
//
// Otherwise it returns nil and follows the file in the background until ctx
// ends. A change is applied about a second after the last write, and logged to
// the default slog logger. If the file is bad or gone, the last good policy stays
// and onError is called once. A nil onError logs that too.
func Watch(ctx context.Context, path string, apply func(*grpclimitv1.Policy) error, onError func(error)) error {
	if onError == nil {
		onError = func(err error) { slog.Error("grpclimit: keeping the last good policy", "error", err) }
	}
	last := read(path)
	if err := last.applyTo(path, apply); err != nil {
		return err
	}
	go func() {
		ticker := time.NewTicker(pollInterval)
		defer ticker.Stop()
		for handled, agreed := last, 0; ; {
			select {
			case <-ctx.Done():
				return
			case <-ticker.C:
			}
			if now := read(path); !now.equal(last) {
				last, agreed = now, 0
			} else if agreed++; agreed == settlePolls && !last.equal(handled) {
				handled = last
				if err := last.applyTo(path, apply); err != nil {
					onError(err)
				} else {
					slog.Info("grpclimit: applied the changed policy", "path", path)
				}
			}
		}
	}()
	return nil
}

// reading is one look at the file.
type reading struct {
	data []byte
	err  error
}

func read(path string) reading {
	data, err := readFile(path)
	return reading{data, err}
}

func (r reading) equal(other reading) bool {
	return (r.err == nil) == (other.err == nil) && bytes.Equal(r.data, other.data)
}

func (r reading) applyTo(path string, apply func(*grpclimitv1.Policy) error) error {
	if r.err != nil {
		return r.err
	}
	p, err := parseFile(path, r.data)
	if err != nil {
		return err
	}
	if err := apply(p); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}
