package scheduler

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/status"
)

// After Abort, upstream may leave the stream open for ever. This is how long it gets to end it.
const abortGrace = time.Second

// errAbandoned ends a call that was aborted and that the server did not end. No caller sees it.
var errAbandoned = errors.New("the server did not end an aborted stream")

// Abort ends the request with this id, and reports whether the server knew it. Its unfinished
// samples end with the reason "abort". SGLang's scheduler servers report true for any id, and also
// end every request whose id starts with this one. vLLM does not say, so there it is always true.
func (c *Client) Abort(ctx context.Context, requestID string) (bool, error) {
	if requestID == "" {
		return false, invalidf("requestID is empty, which some servers take for every request")
	}
	l, err := c.link(ctx)
	if err != nil {
		return false, err
	}
	// The calls are looked up first, so that a later call that reuses the id is left alone.
	calls := c.calls.named(requestID)
	for _, call := range calls {
		call.abortAsked.Store(true)
	}
	known, err := l.codec.abort(ctx, l, requestID)
	if err != nil {
		return false, err
	}
	for _, call := range calls {
		call.endOnceSilent()
	}
	return known, nil
}

// A runningCall is a Generate call that Abort may have to end from this side. The call's reader,
// Abort's caller and a timer share it, so the fields that change are atomic.
type runningCall struct {
	requestID  string
	ended      <-chan struct{}
	cancel     context.CancelCauseFunc
	abortAsked atomic.Bool
	// free ends the work that would outlive the call's cancellation. It may be nil, and runs once.
	free func()
	// progress is even while the reader waits for an update, and odd while it handles one.
	progress atomic.Uint64
}

// confirmsAbort reports whether err is how SGLang's own servers may answer this client's Abort.
func (r *runningCall) confirmsAbort(err error) bool {
	return r.abortAsked.Load() && status.Convert(err).Message() == "Request aborted"
}

// endOnceSilent cancels the call when its reader has waited in vain, so that a slow reader loses no
// message that was sent.
func (r *runningCall) endOnceSilent() {
	before := r.progress.Load()
	time.AfterFunc(abortGrace, func() {
		select {
		case <-r.ended:
		default:
			if before%2 == 0 && r.progress.Load() == before {
				r.cancel(errAbandoned)
			} else {
				r.endOnceSilent()
			}
		}
	})
}

// A callSet holds a client's Generate calls for as long as they run. It is safe for concurrent use.
type callSet struct{ calls sync.Map }

func (s *callSet) add(ctx context.Context, requestID string, free func()) (context.Context, *runningCall) {
	ctx, cancel := context.WithCancelCause(ctx)
	call := &runningCall{requestID: requestID, ended: ctx.Done(), cancel: cancel, free: free}
	s.calls.Store(call, nil)
	return ctx, call
}

func (s *callSet) remove(call *runningCall) {
	s.calls.Delete(call)
	call.cancel(nil)
}

// leave cancels a call that has not run to its end, and frees what that leaves running.
func (r *runningCall) leave() {
	r.cancel(nil)
	if r.free != nil {
		r.free()
	}
}

// leaveAll leaves the calls side by side, so that a silent server delays it only once.
func (s *callSet) leaveAll() {
	var leaving sync.WaitGroup
	for call := range s.calls.Range {
		leaving.Go(call.(*runningCall).leave)
	}
	leaving.Wait()
}

// leftovers returns the function that frees the work which would outlive g's cancellation, if any
// would. SGLang's servers notice a cancellation only while they wait for a lone sample.
func (l *link) leftovers(ctx context.Context, g *generation) func() {
	if !l.Unguarded || !g.streamed && !l.AlwaysStreams {
		return nil
	}
	return sync.OnceFunc(func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), abortGrace)
		defer cancel()
		for _, id := range l.idsToAbort(&g.Request) {
			if _, err := l.codec.abort(ctx, l.withoutRetries(), id); err != nil {
				return // The caller has left, so a failure has nobody to go to.
			}
		}
	})
}

func (s *callSet) named(requestID string) (found []*runningCall) {
	for key := range s.calls.Range {
		if call := key.(*runningCall); call.requestID == requestID {
			found = append(found, call)
		}
	}
	return found
}
