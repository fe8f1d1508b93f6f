// Package serving lets a caller fit a request to whichever worker ends up serving it.
//
// What packages chat and text send depends on the worker's protocol, but package pool picks the
// worker later, and may pick again. So they hand it a [Fit]. That travels in the context, so it also
// passes through a backend of the user's own that wraps a pool.
package serving

import (
	"context"

	"example.com/sglang-scheduler/bindings/golang/internal/dialect"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// A Server is what decides how one worker must be asked. It never changes, so goroutines may share it.
type Server struct {
	*dialect.Dialect
	// Args is the worker's ServerArgs.
	Args map[string]any
}

// A Fit changes a copy of the request to suit server. It runs before each try, on the caller's
// goroutine, so its last run is for the worker that answers. The request may have been fitted to
// another worker before.
type Fit func(server Server, request *scheduler.Request) error

type fitKey struct{}

// WithFit returns a context that carries fit, in place of any other.
func WithFit(ctx context.Context, fit Fit) context.Context {
	return context.WithValue(ctx, fitKey{}, fit)
}

// Apply runs the Fit that ctx carries, if it carries one.
func Apply(ctx context.Context, server Server, request *scheduler.Request) error {
	if fit, ok := ctx.Value(fitKey{}).(Fit); ok {
		return fit(server, request)
	}
	return nil
}
