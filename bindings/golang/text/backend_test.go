package text_test

import (
	"context"
	"iter"
	"testing"

	"example.com/sglang-scheduler/bindings/golang/pool"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/schedulertest"
	"example.com/sglang-scheduler/bindings/golang/text"
)

// A wrapper is a user's own backend, which sees each request before the pool does.
type wrapper struct {
	*pool.Pool
	before func(context.Context, *scheduler.Request)
}

func (w *wrapper) Stream(ctx context.Context, request scheduler.Request) iter.Seq2[scheduler.Event, error] {
	w.before(ctx, &request)
	return w.Pool.Stream(ctx, request)
}

func TestABackendMayChangeARequestAndMakeCallsOfItsOwn(t *testing.T) {
	workers, err := pool.Dial(t.Context(), []string{schedulertest.Fake(t).Address})
	if err != nil {
		t.Fatal(err)
	}
	defer workers.Close()
	plain, err := text.NewClientOn(t.Context(), workers)
	if err != nil {
		t.Fatal(err)
	}
	client, err := text.NewClientOn(t.Context(), &wrapper{workers, func(ctx context.Context, request *scheduler.Request) {
		request.MaxNewTokens = scheduler.Ptr(2)
		other, err := plain.Generate(ctx, "Another prompt", scheduler.Request{MaxNewTokens: scheduler.Ptr(1), IgnoreEOS: true})
		if err != nil || other.Usage.PromptTokens != len("Another prompt") || other.Usage.CompletionTokens != 1 {
			t.Errorf("the backend's own call gave %+v and %v", other, err)
		}
	}})
	if err != nil {
		t.Fatal(err)
	}
	result, err := client.Generate(t.Context(), "Hi", scheduler.Request{MaxNewTokens: scheduler.Ptr(5), IgnoreEOS: true})
	if err != nil || result.Usage.CompletionTokens != 2 {
		t.Errorf("got %+v and %v", result, err)
	}
}
