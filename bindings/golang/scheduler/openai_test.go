package scheduler_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// Released programs may compare with the variable, or assign any error to it.
var _ *error = &scheduler.ErrInvalidRequest

func TestAnInvalidRequestIsInvalidArgument(t *testing.T) {
	_, err := client.Generate(t.Context(), scheduler.Request{InputIDs: prompt, TopP: 2})
	equal(t, "errors.Is", errors.Is(err, scheduler.ErrInvalidRequest), true)
	equal(t, "code", status.Code(err), codes.InvalidArgument)
	equal(t, "message", status.Convert(err).Message(), err.Error())
}

func TestACallKeepsItsContextsCause(t *testing.T) {
	cause := errors.New("the user left")
	silent := serve(t, func(_ *sglangpb.GenerateRequest, stream testserver.Stream) error {
		testserver.Send(stream, testserver.Chunk(0, 1))
		<-stream.Context().Done()
		return stream.Context().Err()
	})
	request := scheduler.Request{InputIDs: prompt}
	ctx, cancel := context.WithCancelCause(t.Context())
	defer cancel(nil)
	var midStream error
	for _, midStream = range silent.Stream(ctx, request) {
		cancel(cause)
	}
	_, beforehand := silent.Health(ctx)
	late, stop := context.WithTimeoutCause(t.Context(), 20*time.Millisecond, cause)
	defer stop()
	_, timedOut := silent.Generate(late, request)
	for err, want := range map[error]error{
		midStream: context.Canceled, beforehand: context.Canceled, silent.WaitUntilReady(ctx): context.Canceled, timedOut: context.DeadlineExceeded,
	} {
		if !errors.Is(err, cause) || !errors.Is(err, want) || status.Code(err) != status.FromContextError(want).Code() {
			t.Errorf("got %v, want both %v and the cause", err, want)
		}
	}
}

func TestEachFailureHasItsHTTPStatus(t *testing.T) {
	equal(t, "nil", scheduler.HTTPStatus(nil), 200)
	for err, want := range map[error]int{
		scheduler.ErrInvalidRequest:   400,
		&scheduler.UnsupportedError{}: 400,
		&scheduler.ContextLengthError{ServerError: scheduler.ServerError{Code: codes.Aborted}}: 400,
		&scheduler.ServerError{Code: codes.NotFound}:                                           404,
		&scheduler.ServerError{Code: codes.ResourceExhausted}:                                  429,
		context.Canceled:    499,
		errors.New("a bug"): 500,
		&scheduler.ServerError{Code: codes.Unauthenticated}:  502,
		&scheduler.IncompleteStreamError{}:                   502,
		&scheduler.ServerError{Code: codes.Unavailable}:      503,
		&scheduler.ServerError{Code: codes.DeadlineExceeded}: 504,
	} {
		equal(t, err.Error(), scheduler.HTTPStatus(fmt.Errorf("wrapped: %w", err)), want)
	}
}

func ExampleUsage_OpenAI() {
	asJSON, _ := json.Marshal(scheduler.Usage{PromptTokens: 9, CachedTokens: 8, CompletionTokens: 3}.OpenAI())
	fmt.Println(string(asJSON))
	// Output: {"prompt_tokens":9,"completion_tokens":3,"total_tokens":12,"prompt_tokens_details":{"cached_tokens":8}}
}
