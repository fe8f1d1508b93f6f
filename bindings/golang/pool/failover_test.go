package pool_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/pool"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

func eachWay(t *testing.T, test func(*testing.T, way)) {
	for name, call := range ways {
		t.Run(name, func(t *testing.T) { test(t, call) })
	}
}

func TestOnlyAWorkersFaultBeforeTheFirstTokenFailsOver(t *testing.T) {
	refusing := func(code codes.Code) testserver.Handler { return failing(status.Error(code, "no")) }
	late := func(_ *sglangpb.GenerateRequest, stream testserver.Stream) error {
		testserver.Send(stream, testserver.Chunk(0, 7))
		return status.Error(codes.Unavailable, "no")
	}
	tokenless := func(_ *sglangpb.GenerateRequest, stream testserver.Stream) error {
		testserver.Send(stream, testserver.Chunk(0))
		return status.Error(codes.Unavailable, "no")
	}
	for name, c := range map[string]struct {
		first testserver.Handler
		want  codes.Code
	}{
		"draining":       {refusing(codes.Unavailable), codes.OK},
		"full":           {refusing(codes.ResourceExhausted), codes.OK},
		"closing":        {refusing(codes.Canceled), codes.OK},
		"no such RPC":    {refusing(codes.Unimplemented), codes.OK},
		"empty stream":   {testserver.Respond(), codes.OK},
		"no token yet":   {tokenless, codes.OK},
		"bad request":    {refusing(codes.InvalidArgument), codes.InvalidArgument},
		"internal error": {refusing(codes.Internal), codes.Internal},
		"aborted":        {refusing(codes.Aborted), codes.Aborted},
		"after a token":  {late, codes.Unavailable},
	} {
		t.Run(name, func(t *testing.T) {
			eachWay(t, func(t *testing.T, call way) {
				first, second := newMock(t, c.first), newMock(t, testserver.Count)
				tokens, err := call(t.Context(), dialInOrder(t, first, second), short)
				moved := second.calls.Load() == 1 && tokens == 3
				if status.Code(err) != c.want || first.calls.Load() != 1 || moved != (c.want == codes.OK) {
					t.Errorf("got %d tokens and %v after %d and %d calls", tokens, err, first.calls.Load(), second.calls.Load())
				}
			})
		})
	}
}

func TestACallWaitingOnAKilledWorkerMoves(t *testing.T) {
	eachWay(t, func(t *testing.T, call way) {
		first, second := newMock(t, stall), newMock(t, testserver.Count)
		done := inBackground(t, call, dialInOrder(t, first, second), short)
		eventually(t, "the call arrives", func() bool { return first.calls.Load() == 1 })
		first.kill()
		if err := <-done; err != nil || second.calls.Load() != 1 {
			t.Errorf("got %v", err)
		}
	})
}

func TestAnAbortMovesTheCallOnlyIfItsWorkerIsShuttingDown(t *testing.T) {
	aborted := testserver.Complete(0, 0)
	aborted.GetComplete().FinishReason = "abort"
	eachWay(t, func(t *testing.T, call way) {
		for unhealthy, want := range map[bool]int{true: 3, false: 0} {
			first := newMock(t, testserver.Respond(aborted))
			p := dialInOrder(t, first, newMock(t, testserver.Count), pool.WithHealthInterval(time.Hour))
			first.unhealthy.Store(unhealthy)
			if tokens, err := call(t.Context(), p, short); tokens != want || err != nil {
				t.Errorf("unhealthy is %v: got %d tokens and %v", unhealthy, tokens, err)
			}
		}
	})
}

func TestTheFirstTokenTimeoutCancelsTheSlowCall(t *testing.T) {
	const timeout = 300 * time.Millisecond
	eachWay(t, func(t *testing.T, call way) {
		t.Parallel()
		cancelled := make(chan error, 1)
		first := newMock(t, func(request *sglangpb.GenerateRequest, stream testserver.Stream) error {
			cancelled <- stall(request, stream)
			return nil
		})
		// Only the first token is timed.
		second := newMock(t, func(_ *sglangpb.GenerateRequest, stream testserver.Stream) error {
			testserver.Send(stream, testserver.Chunk(0, 7))
			time.Sleep(timeout * 3 / 2)
			return testserver.Send(stream, testserver.Chunk(0, 8), testserver.Complete(0, 2, 7, 8))
		})
		tokens, err := call(t.Context(), dialInOrder(t, first, second, pool.WithFirstTokenTimeout(timeout)), short)
		if tokens != 2 || err != nil || <-cancelled != context.Canceled {
			t.Errorf("got %d tokens and %v", tokens, err)
		}
	})
}

func TestACancelledCallStaysAndKeepsItsCause(t *testing.T) {
	ctx, cancel := context.WithCancelCause(t.Context())
	cause := errors.New("the user left")
	first, second := newMock(t, func(request *sglangpb.GenerateRequest, stream testserver.Stream) error {
		cancel(cause)
		return stall(request, stream)
	}), newMock(t, testserver.Count)
	p := dialInOrder(t, first, second)
	for range 2 { // The second call is cancelled before it starts.
		if _, err := stream(ctx, p, short); !errors.Is(err, context.Canceled) || !errors.Is(err, cause) || second.calls.Load() != 0 {
			t.Errorf("got %v", err)
		}
	}
}

func TestAWorkerThatLacksAnOptionGivesWay(t *testing.T) {
	seeded := short
	seeded.Seed = scheduler.Ptr(1)
	p := dial(t, []*mock{newMock(t, testserver.Count)})
	if _, err := stream(t.Context(), p, seeded); !errors.Is(err, errors.ErrUnsupported) || errors.Is(err, pool.ErrNoWorker) {
		t.Errorf("got %v", err)
	}
	able := newMock(t, testserver.Count, func(m *mock) { m.OnServerInfo = testserver.Extensions("sampling_seed") })
	p.Add(t.Context(), able.address)
	for range 4 {
		must(stream(t.Context(), p, seeded))
	}
	if able.calls.Load() != 4 {
		t.Errorf("it got %d calls", able.calls.Load())
	}
}

func TestTheErrorSaysWhyEachWorkerFailed(t *testing.T) {
	full, dead := newMock(t, failing(status.Error(codes.ResourceExhausted, "the queue is full"))), newMock(t, stall)
	dead.kill()
	for want, mocks := range map[string][]*mock{"the queue is full; " + dead.address: {full, dead}, "refused": {dead}, "is empty": nil} {
		_, err := stream(t.Context(), dial(t, mocks), short)
		code := map[bool]codes.Code{true: codes.ResourceExhausted, false: codes.Unavailable}[len(mocks) == 2]
		if !errors.Is(err, pool.ErrNoWorker) || !errors.As(err, new(*scheduler.ServerError)) || status.Code(err) != code || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestAbortReachesOnlyItsWorkerAndEndsFailover(t *testing.T) {
	first, second := newMock(t, stall), newMock(t, testserver.Count)
	p, named := dialInOrder(t, first, second), short
	named.RequestID = "r"
	done := inBackground(t, stream, p, named)
	eventually(t, "the call arrives", func() bool { return first.calls.Load() == 1 })
	if !must(p.Abort(t.Context(), "r")) || first.aborts.Load() != 1 || second.aborts.Load() != 0 {
		t.Errorf("the workers got %d and %d aborts", first.aborts.Load(), second.aborts.Load())
	}
	first.kill()
	if <-done; second.calls.Load() != 0 {
		t.Error("an aborted call moved")
	}
	if must(p.Abort(t.Context(), "of another process")); second.aborts.Load() != 1 {
		t.Error("an unknown id was not passed on")
	}
}
