package scheduler

import (
	"cmp"
	"context"
	"math"
	"reflect"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// FlushCache empties the prefix cache. It reports false if requests still run after wait.
func (c *Client) FlushCache(ctx context.Context, wait time.Duration) (bool, error) {
	l, err := c.link(ctx)
	if err != nil {
		return false, err
	}
	flushed, err := l.codec.flushCache(ctx, l, wait)
	// The caller's own deadline has the same code, and can be reported before ctx notices it.
	deadline, limited := ctx.Deadline()
	if l.BusyFlushTimesOut && status.Code(err) == codes.DeadlineExceeded && (!limited || time.Now().Before(deadline)) {
		return false, nil
	}
	return flushed, err
}

// ProfileOptions says what to profile. A field left at zero lets the server choose.
type ProfileOptions struct {
	// OutputDir is a folder on the server.
	OutputDir string
	// StartStep is the engine step at which to begin, and NumSteps how many to record.
	StartStep, NumSteps int
	// Activities are words such as "CPU" and "GPU".
	Activities []string
	// WithStack records each operation's call stack, and RecordShapes the shapes of its tensors.
	WithStack, RecordShapes *bool
	// ByStage gives prefill and decode separate traces.
	ByStage bool
}

func (o ProfileOptions) setsAny() bool {
	if len(o.Activities) == 0 {
		o.Activities = nil
	}
	return !reflect.ValueOf(o).IsZero()
}

// StartProfile starts the profiler, and returns the server's message.
func (c *Client) StartProfile(ctx context.Context, options ProfileOptions) (string, error) {
	if err := cmp.Or(
		inRange("StartStep", options.StartStep, 0, math.MaxInt32),
		inRange("NumSteps", options.NumSteps, 0, math.MaxInt32),
	); err != nil {
		return "", err
	}
	l, err := c.link(ctx)
	if err != nil {
		return "", err
	}
	if err := l.allow(optionSet{"ProfileOptions": options.setsAny()}); err != nil {
		return "", err
	}
	return l.codec.startProfile(ctx, l, options)
}

// StopProfile has the server write its traces, and returns the server's message.
func (c *Client) StopProfile(ctx context.Context) (string, error) {
	l, err := c.link(ctx)
	if err != nil {
		return "", err
	}
	return l.codec.stopProfile(ctx, l)
}

// A LoRA is an adapter on the server.
type LoRA struct {
	// ID is what [Request.LoRAID] takes.
	ID string
	// Name is for people. The default is the ID. The native services know an adapter by one word, so
	// there the two may not differ.
	Name string
	// Path is the adapter's PEFT folder on the server.
	Path string
	// Pinned keeps it from being evicted for another.
	Pinned bool
}

// LoadLoRA makes adapter available to requests.
func (c *Client) LoadLoRA(ctx context.Context, adapter LoRA) error {
	l, err := c.link(ctx)
	if err != nil {
		return err
	}
	adapter.Name = cmp.Or(adapter.Name, adapter.ID)
	if err := l.allow(optionSet{"LoRA.Name": adapter.Name != cmp.Or(adapter.ID, adapter.Name), "LoRA.Pinned": adapter.Pinned}); err != nil {
		return err
	}
	return l.codec.loadLoRA(ctx, l, adapter)
}

// UnloadLoRA removes the adapter with this id.
func (c *Client) UnloadLoRA(ctx context.Context, id string) error {
	l, err := c.link(ctx)
	if err != nil {
		return err
	}
	return l.codec.unloadLoRA(ctx, l, id)
}

// ListLoRAs returns the loaded adapters.
func (c *Client) ListLoRAs(ctx context.Context) ([]LoRA, error) {
	l, err := c.link(ctx)
	if err != nil {
		return nil, err
	}
	return l.codec.listLoRAs(ctx, l)
}
