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
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// stall sends one chunk, and closes ended once the call is cancelled.
func stall(ended chan<- struct{}) testserver.Handler {
	return func(_ *sglangpb.GenerateRequest, stream testserver.Stream) error {
		testserver.Send(stream, testserver.Chunk(0, 1))
		<-stream.Context().Done()
		close(ended)
		return status.FromContextError(stream.Context().Err()).Err()
	}
}

// await's limit is there only to turn a hang into a failure.
func await(t *testing.T, ended <-chan struct{}) {
	t.Helper()
	select {
	case <-ended:
	case <-time.After(time.Minute):
		t.Fatal("the server is still working on the request")
	}
}

var long = scheduler.Request{InputIDs: prompt, N: 3, MaxNewTokens: scheduler.Ptr(10_000)}

func TestBreakEndsTheWorkWithoutAnAbortThatCouldHitOtherIDs(t *testing.T) {
	ended := make(chan struct{})
	var unaryCalls atomic.Int32
	count := func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		unaryCalls.Add(1)
		return handler(ctx, request)
	}
	client := dial(t, testserver.Serve(t, testserver.Worker{OnGenerate: stall(ended)}.Server(grpc.UnaryInterceptor(count))))
	request := long
	request.RequestID = "job-1"
	for _, err := range client.Stream(t.Context(), request) {
		equal(t, "error", err, nil)
		break
	}
	await(t, ended)
	equal(t, "unary calls", unaryCalls.Load(), 0)
}

func TestCancellingOrClosingEndsTheWork(t *testing.T) {
	for name, interrupt := range map[string]func(*scheduler.Client, context.CancelFunc){
		"cancel": func(_ *scheduler.Client, cancel context.CancelFunc) { cancel() },
		"close":  func(client *scheduler.Client, _ context.CancelFunc) { client.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			ended := make(chan struct{})
			client := serve(t, stall(ended))
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			var failure error
			for _, failure = range client.Stream(ctx, long) {
				interrupt(client, cancel)
			}
			await(t, ended)
			equal(t, "code", as[*scheduler.ServerError](t, failure).Code, codes.Canceled)
			equal(t, "matches context.Canceled", errors.Is(failure, context.Canceled), true)
			equal(t, "matches context.DeadlineExceeded", errors.Is(failure, context.DeadlineExceeded), false)
		})
	}
}

func TestADeadlineReachesTheServerAndEndsTheCall(t *testing.T) {
	client := serve(t, func(request *sglangpb.GenerateRequest, stream testserver.Stream) error {
		if _, ok := stream.Context().Deadline(); !ok {
			return errors.New("the call has no deadline")
		}
		return stall(make(chan struct{}))(request, stream)
	})
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	_, err := client.Generate(ctx, long)
	equal(t, "code", status.Code(err), codes.DeadlineExceeded)
	equal(t, "matches context.DeadlineExceeded", errors.Is(err, context.DeadlineExceeded), true)
}

func TestDialTakesAURLAndOptions(t *testing.T) {
	agents := make(chan string, 1)
	address := testserver.Serve(t, testserver.Worker{OnGenerate: func(request *sglangpb.GenerateRequest, stream testserver.Stream) error {
		agents <- metadata.ValueFromIncomingContext(stream.Context(), "user-agent")[0]
		return testserver.Count(request, stream)
	}}.Server())
	for _, target := range []string{address, "grpc://" + address, "grpc://" + address + "/"} {
		generate(t, dial(t, target, scheduler.WithDialOptions(grpc.WithUserAgent("mine"))), scheduler.Request{InputIDs: prompt})
		equal(t, "the option applies", strings.HasPrefix(<-agents, "mine "), true)
	}
	for _, target := range []string{"", "grpc://", "http://" + address, "grpcs://" + address} {
		if _, err := scheduler.Dial(target); err == nil || !strings.Contains(err.Error(), "want host:port") {
			t.Errorf("Dial(%q): %v", target, err)
		}
	}
}

func TestALostServerIsUnavailable(t *testing.T) {
	server := testserver.Worker{OnGenerate: stall(make(chan struct{}))}.Server()
	var failure error
	for _, failure = range dial(t, testserver.Serve(t, server)).Stream(t.Context(), long) {
		server.Stop()
	}
	equal(t, "code", as[*scheduler.ServerError](t, failure).Code, codes.Unavailable)
}

func TestABorrowedConnectionStaysOpenAndTakesLargeMessages(t *testing.T) {
	large := testserver.Complete(0, 1, 7)
	large.RequestId = strings.Repeat("x", 5<<20)
	conn := testserver.Connect(t, testserver.Serve(t, testserver.Worker{OnGenerate: testserver.Respond(large)}.Server()))
	equal(t, "Close", scheduler.NewClient(conn).Close(), nil)

	result := generate(t, scheduler.NewClient(conn), scheduler.Request{InputIDs: prompt})
	equal(t, "ids", result.Completions[0].TokenIDs, []uint32{7})
}

func TestConcurrentCallsStayApart(t *testing.T) {
	worker := testserver.Worker{OnGenerate: testserver.Count, OnServerInfo: testserver.Extensions("sampling_seed")}
	client := dial(t, testserver.Serve(t, worker.Server()))
	shared := map[string]any{"key": "value"}
	var calls sync.WaitGroup
	for length := range 16 {
		calls.Go(func() {
			request := scheduler.Request{InputIDs: prompt, N: 2, MaxNewTokens: &length, Seed: &length, CustomParams: shared}
			if result, err := client.Generate(t.Context(), request); err != nil || result.Usage.CompletionTokens != 2*length {
				t.Errorf("length %d: got %+v, %v", length, result, err)
			}
		})
	}
	calls.Wait()
}
