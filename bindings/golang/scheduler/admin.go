package scheduler

import (
	"cmp"
	"context"
	"math"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

// FlushCache empties the prefix cache. It reports false if requests still run after wait.
func (c *Client) FlushCache(ctx context.Context, wait time.Duration) (bool, error) {
	l, err := c.link(ctx)
	if err != nil {
		return false, err
	}
	reply, err := unary[sglangpb.FlushCacheResponse](ctx, l, "FlushCache", &sglangpb.FlushCacheRequest{TimeoutS: float32(wait.Seconds())})
	// The caller's own deadline has the same code, and can be reported before ctx notices it.
	deadline, limited := ctx.Deadline()
	if l.lateFlushFails && status.Code(err) == codes.DeadlineExceeded && (!limited || time.Now().Before(deadline)) {
		return false, nil
	}
	return reply.GetSuccess(), err
}

// ProfileOptions says what to profile. A field left at zero lets the server choose.
type ProfileOptions struct {
	// OutputDir is a folder on the server.
	OutputDir string
	// StartStep is the engine step at which to begin, and NumSteps how many to record.
	StartStep, NumSteps int
	// Activities are words such as "CPU" and "GPU".
	Activities              []string
	WithStack, RecordShapes *bool
	// ByStage gives prefill and decode separate traces.
	ByStage bool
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
	request := &sglangpb.StartProfileRequest{
		OutputDir:      unlessZero(options.OutputDir),
		StartStep:      unlessZero(int32(options.StartStep)),
		NumSteps:       unlessZero(int32(options.NumSteps)),
		Activities:     options.Activities,
		WithStack:      options.WithStack,
		RecordShapes:   options.RecordShapes,
		ProfileByStage: options.ByStage,
	}
	if err := l.allow(map[string]bool{"ProfileOptions": proto.Size(request) > 0}); err != nil {
		return "", err
	}
	reply, err := succeeded(unary[sglangpb.ProfileResponse](ctx, l, "StartProfile", request))
	return reply.GetMessage(), err
}

// StopProfile has the server write its traces, and returns the server's message.
func (c *Client) StopProfile(ctx context.Context) (string, error) {
	reply, err := succeeded(askAny[sglangpb.ProfileResponse](ctx, c, "StopProfile", &sglangpb.StopProfileRequest{}))
	return reply.GetMessage(), err
}

// A LoRA is an adapter on the server.
type LoRA struct {
	// ID is what [Request.LoRAID] takes.
	ID string
	// Name is for people. The default is the ID.
	Name string
	// Path is the adapter's PEFT folder on the server.
	Path string
	// Pinned keeps it from being evicted for another.
	Pinned bool
}

// LoadLoRA makes adapter available to requests.
func (c *Client) LoadLoRA(ctx context.Context, adapter LoRA) error {
	_, err := succeeded(askAny[sglangpb.LoadLoRAAdapterResponse](ctx, c, "LoadLoRAAdapter", &sglangpb.LoadLoRAAdapterRequest{
		LoraId: adapter.ID, LoraName: cmp.Or(adapter.Name, adapter.ID), LoraPath: adapter.Path, Pinned: adapter.Pinned,
	}))
	return err
}

// UnloadLoRA removes the adapter with this id.
func (c *Client) UnloadLoRA(ctx context.Context, id string) error {
	_, err := succeeded(askAny[sglangpb.UnloadLoRAAdapterResponse](ctx, c, "UnloadLoRAAdapter", &sglangpb.UnloadLoRAAdapterRequest{LoraId: id}))
	return err
}

// ListLoRAs returns the loaded adapters.
func (c *Client) ListLoRAs(ctx context.Context) ([]LoRA, error) {
	reply, err := askAny[sglangpb.ListLoadedLoRAAdaptersResponse](ctx, c, "ListLoadedLoRAAdapters", &sglangpb.ListLoadedLoRAAdaptersRequest{})
	var adapters []LoRA
	for _, each := range reply.GetLoadedAdapters() {
		adapters = append(adapters, LoRA{ID: each.LoraId, Name: each.LoraName, Path: each.LoraPath, Pinned: each.Pinned})
	}
	return adapters, err
}

type outcome interface {
	GetSuccess() bool
	GetMessage() string
}

// succeeded turns a refusal inside a reply into an error, so that it cannot be overlooked.
func succeeded[R outcome](reply R, err error) (R, error) {
	if err == nil && !reply.GetSuccess() {
		var none R
		return none, &ServerError{Code: codes.FailedPrecondition, Message: reply.GetMessage()}
	}
	return reply, err
}

func unlessZero[T comparable](value T) *T {
	var zero T
	if value == zero {
		return nil
	}
	return &value
}
