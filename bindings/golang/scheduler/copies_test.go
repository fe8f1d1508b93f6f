package scheduler_test

import (
	"context"
	"errors"
	"math"
	"slices"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	nativepb "example.com/sglang-scheduler/bindings/golang/gen/vllm_native"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// A copyCall is one call at the server. With the seed 0, its seed is its sample's index.
type copyCall struct {
	grpc.ServerStream
	request nativepb.GenerateRequest
}

func (c *copyCall) seed() int64 { return c.request.Sampling.GetSeed() }

// say sends one token, and ends the sample unless reason is NOT_FINISHED.
func (c *copyCall) say(id uint32, reason nativepb.FinishInfo_FinishReason) error {
	return c.SendMsg(&nativepb.GenerateResponse{
		PromptInfo: &nativepb.PromptInfo{NumPromptTokens: 2},
		Outputs: &nativepb.SequenceOutput{TokenIds: []uint32{id}, FinishInfo: &nativepb.FinishInfo{
			FinishReason: reason, NumOutputTokens: 1, NumCachedTokens: scheduler.Ptr(1 + min(id, 1)),
		}},
	})
}

// hold keeps the call open until it is cancelled, and then reports that.
func (c *copyCall) hold(cancelled chan<- struct{}) error {
	<-c.Context().Done()
	cancelled <- struct{}{}
	return c.Context().Err()
}

func serveCopies(t *testing.T, handle func(*copyCall) error, options ...grpc.ServerOption) *scheduler.Client {
	server := grpc.NewServer(append(options, grpc.WaitForHandlers(true), grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		call := &copyCall{ServerStream: stream}
		if method, _ := grpc.MethodFromServerStream(stream); method != "/vllm.Inference/GenerateStream" {
			return status.Error(codes.Unimplemented, method)
		}
		if err := stream.RecvMsg(&call.request); err != nil {
			return err
		}
		return handle(call)
	}))...)
	return dial(t, testserver.Serve(t, server), scheduler.WithProtocol(scheduler.VLLMNative))
}

func three() scheduler.Request {
	return scheduler.Request{InputIDs: prompt, N: 3, Seed: scheduler.Ptr(0), RequestID: "job"}
}

func TestCopiesShareTheIDAndFitAnyLimitOnStreams(t *testing.T) {
	client := serveCopies(t, func(call *copyCall) error {
		equal(t, "id", call.request.RequestId, "job")
		return call.say(uint32(call.seed()), nativepb.FinishInfo_LENGTH)
	}, grpc.MaxConcurrentStreams(1))
	_, result := stream(t, client, three())
	equal(t, "usage, with the first copy's cached count", result.Usage, scheduler.Usage{PromptTokens: 2, CachedTokens: 1, CompletionTokens: 3})

	request := three()
	request.Seed = scheduler.Ptr(math.MaxInt32 - 1)
	_, result = stream(t, client, request)
	for index, seed := range []uint32{math.MaxInt32 - 1, math.MaxInt32, 0} {
		equal(t, "seed", result.Completions[index].TokenIDs, []uint32{seed})
	}
}

func TestWhateverEndsTheLoopCancelsEveryCopy(t *testing.T) {
	for _, ending := range []string{"break", "cancel", "failure"} {
		t.Run(ending, func(t *testing.T) {
			var calls atomic.Int32
			cancelled, fail := make(chan struct{}, 3), make(chan struct{})
			client := serveCopies(t, func(call *copyCall) error {
				calls.Add(1)
				call.say(5, nativepb.FinishInfo_NOT_FINISHED)
				if ending == "failure" && call.seed() == 1 {
					<-fail
					cancelled <- struct{}{}
					return status.Error(codes.Unavailable, "gone")
				}
				return call.hold(cancelled)
			})
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			var failure error
			for event, err := range client.Stream(ctx, three()) {
				if failure = err; event.Usage.CompletionTokens < 3 {
					continue
				}
				if ending == "break" {
					break
				}
				map[string]func(){"cancel": cancel, "failure": func() { close(fail) }}[ending]()
			}
			for range 3 {
				await(t, cancelled)
			}
			equal(t, "code", status.Code(failure), map[string]codes.Code{"cancel": codes.Canceled, "failure": codes.Unavailable}[ending])
			equal(t, "calls, none of them retried", calls.Load(), 3)
			if failure != nil {
				equal(t, "partial", as[*scheduler.ServerError](t, failure).Partial.Usage.CompletionTokens, 3)
			}
		})
	}
}

func TestCopiesAreRetriedTogetherUntilOneAnswers(t *testing.T) {
	var calls atomic.Int32
	arrived, cancelled := make(chan struct{}, 2), make(chan struct{}, 2)
	client := serveCopies(t, func(call *copyCall) error {
		switch number := calls.Add(1); {
		case number < 3:
			arrived <- struct{}{}
			return call.hold(cancelled)
		case number == 3:
			<-arrived
			<-arrived
			return status.Error(codes.Unavailable, "loading")
		}
		return call.say(5, nativepb.FinishInfo_LENGTH)
	})
	_, result := stream(t, client, three())
	equal(t, "tokens and calls", []int{result.Usage.CompletionTokens, int(calls.Load())}, []int{3, 6})
}

func TestACopyThatAnAbortMissedEndsToo(t *testing.T) {
	t.Parallel()
	cancelled := make(chan struct{}, 1)
	client := serveCopies(t, func(call *copyCall) error {
		if call.seed() < 2 {
			return call.say(5, nativepb.FinishInfo_ABORTED)
		}
		return call.hold(cancelled)
	})
	_, result := stream(t, client, three())
	await(t, cancelled)
	equal(t, "tokens", result.Usage.CompletionTokens, 2)
	if slices.ContainsFunc(result.Completions, func(sample scheduler.Completion) bool { return sample.FinishReason != "abort" }) {
		t.Errorf("got %+v", result.Completions)
	}
}

func TestTooManyCopiesAreRefused(t *testing.T) {
	client := serveCopies(t, func(*copyCall) error { return errors.New("a call arrived") })
	_, err := drain(t, client, scheduler.Request{InputIDs: prompt, N: 1025})
	wantUnsupported(t, err, "N", scheduler.VLLMNative)
}
