package scheduler_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// intercept serves handler, and answers every unary call with unary.
func intercept(t *testing.T, handler testserver.Handler, unary func(request any) (any, error)) *scheduler.Client {
	answer := func(_ context.Context, request any, _ *grpc.UnaryServerInfo, _ grpc.UnaryHandler) (any, error) {
		return unary(request)
	}
	return dial(t, testserver.Serve(t, testserver.Worker{OnGenerate: handler}.Server(grpc.UnaryInterceptor(answer))))
}

func TestOnlyUnavailableIsRetriedAndOnlySoOften(t *testing.T) {
	for name, test := range map[string]struct {
		code    codes.Code
		options []scheduler.Option
		calls   int
	}{
		"by default":   {codes.Unavailable, nil, 3},
		"turned off":   {codes.Unavailable, []scheduler.Option{scheduler.WithMaxRetries(0)}, 1},
		"another code": {codes.InvalidArgument, nil, 1},
	} {
		for method, call := range map[string]func(*scheduler.Client) (any, error){
			"Generate":    func(c *scheduler.Client) (any, error) { return c.Generate(t.Context(), long) },
			"HealthCheck": func(c *scheduler.Client) (any, error) { return c.Health(t.Context()) },
		} {
			t.Run(name+"/"+method, func(t *testing.T) {
				t.Parallel()
				requests := make(chan []byte, 8)
				answers := testserver.Answers{method: {Requests: requests, Status: status.Error(test.code, "no")}}
				_, err := call(scheduler.NewClient(testserver.Connect(t, testserver.Serve(t, answers.Server())), test.options...))
				equal(t, "code", as[*scheduler.ServerError](t, err).Code, test.code)
				equal(t, "calls", len(requests), test.calls)
			})
		}
	}
}

func TestARetryThatWorksLeavesNoTrace(t *testing.T) {
	var calls atomic.Int32
	client := serve(t, func(request *sglangpb.GenerateRequest, stream testserver.Stream) error {
		if calls.Add(1) == 1 {
			return status.Error(codes.Unavailable, "the queue is full")
		}
		return testserver.Count(request, stream)
	})
	_, result := stream(t, client, scheduler.Request{InputIDs: prompt, MaxNewTokens: scheduler.Ptr(2)})
	equal(t, "ids", result.Completions[0].TokenIDs, []uint32{10, 11})
}

func TestAbortEndsAStreamThatTheServerLeavesOpen(t *testing.T) {
	t.Parallel()
	ended := make(chan struct{})
	client := intercept(t, stall(ended), func(request any) (any, error) {
		return &sglangpb.AbortResponse{Success: request.(*sglangpb.AbortRequest).RequestId == "job"}, nil
	})
	var result *scheduler.Result
	for event, err := range client.Stream(t.Context(), scheduler.Request{InputIDs: prompt, N: 2, RequestID: "job"}) {
		check(t, err)
		if result = event.Result; event.Completion == nil {
			known, err := client.Abort(t.Context(), "job")
			check(t, err)
			equal(t, "known", known, true)
		}
	}
	await(t, ended)
	equal(t, "samples", result.Completions, []scheduler.Completion{
		{Index: 0, TokenIDs: []uint32{1}, FinishReason: "abort"}, {Index: 1, FinishReason: "abort"},
	})
}

func TestAbortDoesNotCutOffASlowReader(t *testing.T) {
	t.Parallel()
	resumed := make(chan struct{})
	client := intercept(t, func(_ *sglangpb.GenerateRequest, stream testserver.Stream) error {
		testserver.Send(stream, testserver.Chunk(0, 1))
		<-resumed
		return testserver.Send(stream, testserver.Complete(0, 2, 2))
	}, func(any) (any, error) { return &sglangpb.AbortResponse{}, nil })
	var result *scheduler.Result
	for event, err := range client.Stream(t.Context(), scheduler.Request{InputIDs: prompt, RequestID: "job"}) {
		check(t, err)
		if result = event.Result; result == nil {
			_, err := client.Abort(t.Context(), "job")
			equal(t, "Abort's error", err, nil)
			time.Sleep(1200 * time.Millisecond) // Longer than the client waits for a silent server.
			close(resumed)
		}
	}
	equal(t, "ids", result.Completions[0].TokenIDs, []uint32{1, 2})
}

func TestWaitUntilReadyOutlastsAWarmUp(t *testing.T) {
	var asked atomic.Int32
	client := intercept(t, nil, func(any) (any, error) {
		if asked.Add(1) == 1 {
			return nil, status.Error(codes.Unavailable, "loading")
		}
		return &sglangpb.HealthCheckResponse{Healthy: asked.Load() == 3}, nil
	})
	check(t, client.WaitUntilReady(t.Context()))
	equal(t, "questions", asked.Load(), 3)
}

func TestWaitUntilReadySaysWhyItGaveUp(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var asked atomic.Int32
	err := intercept(t, nil, func(any) (any, error) {
		if asked.Add(1) == 2 {
			cancel()
		}
		return &sglangpb.HealthCheckResponse{Message: "warming up"}, nil
	}).WaitUntilReady(ctx)
	equal(t, err.Error(), errors.Is(err, context.Canceled) && strings.HasSuffix(err.Error(), "not ready: warming up"), true)

	err = serve(t, nil).WaitUntilReady(t.Context())
	equal(t, "code of what waiting cannot cure", status.Code(err), codes.Unimplemented)
}

func TestLeavingKVEventsEndsTheSubscription(t *testing.T) {
	ended := make(chan struct{})
	hold := func(_ any, stream grpc.ServerStream) error {
		stream.SendMsg(&sglangpb.KvEventBatch{DpRank: proto.Int32(1), Timestamp: 2, Snapshot: &sglangpb.KvSnapshotChunk{}})
		<-stream.Context().Done()
		close(ended)
		return nil
	}
	client := dial(t, testserver.Serve(t, grpc.NewServer(grpc.UnknownServiceHandler(hold))))
	for batch, err := range client.KVEvents(t.Context(), 0) {
		check(t, err)
		equal(t, "batch", batch, scheduler.KVBatch{Rank: 1, Time: time.Unix(2, 0), IsSnapshot: true})
		break
	}
	await(t, ended)
}

func TestGenerateManyKeepsOrderAndItsLimit(t *testing.T) {
	const limit = 3
	var running, excess atomic.Int32
	full := make(chan struct{})
	open := sync.OnceFunc(func() { close(full) })
	client := serve(t, func(request *sglangpb.GenerateRequest, stream testserver.Stream) error {
		if now := running.Add(1); now > limit {
			excess.Add(1)
		} else if now == limit {
			time.AfterFunc(20*time.Millisecond, open) // Time for a call too many to show up.
		}
		<-full
		running.Add(-1)
		return testserver.Count(request, stream)
	})
	requests := make([]scheduler.Request, 12)
	for i := range requests {
		requests[i] = scheduler.Request{InputIDs: prompt, MaxNewTokens: &i}
	}
	requests[1].InputIDs = nil

	results, failures := client.GenerateMany(t.Context(), requests, limit)
	equal(t, "calls over the limit", excess.Load(), 0)
	for i, result := range results {
		equal(t, "failed", failures[i] != nil, i == 1)
		if i != 1 {
			equal(t, "length", result.Usage.CompletionTokens, i)
		}
	}
}
