package fakeworker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	rpccode "google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
)

// A client whose deadline passes cancels the call, and that can arrive just before our own timer.
const deadlineSlack = 50 * time.Millisecond

// An openCall is what Generate and Embed share: a rule, an entry in the journal, and the waits that
// an abort ends. It belongs to the goroutine of that call's handler, and takes the worker's lock to
// touch the journal.
type openCall struct {
	w         *worker
	ctx       context.Context
	journaled *journaledCall
	// rule is empty if no rule took the call.
	rule *adminpb.Rule
}

// An ending is a call's entry in the journal, and its status.
type ending struct {
	outcome, message string
	err              error
}

var errDrop = errors.New("the connection is to be dropped")

// admit finds the call's rule and journals it. If it is refused, admit ends it and returns its status.
func (c *openCall) admit(entry *adminpb.Call, check func() error) error {
	c.w.mu.Lock()
	defer c.w.mu.Unlock()
	isTaken := c.w.journal.find(entry.RequestId) != nil
	c.rule, entry.Rule = c.w.script.take(entry)
	c.journaled = c.w.journal.add(entry)
	c.journaled.mayStall = c.rule.StallAfterTokens != nil
	code, refusal := codes.InvalidArgument, check()
	if c.w.isStopping {
		code, refusal = codes.Unavailable, errors.New("the server is shutting down")
	} else if isTaken {
		refusal = fmt.Errorf("request_id %q is still running", entry.RequestId)
	}
	if refusal != nil {
		c.w.journal.end(c.journaled, "error", refusal.Error())
		return status.Error(code, refusal.Error())
	}
	if c.rule.DropAfterTokens != nil {
		grpc.SetSendCompressor(c.ctx, encoding.Identity) // The connection must see the marker.
	}
	return nil
}

func (c *openCall) record(end ending) {
	c.w.mu.Lock()
	defer c.w.mu.Unlock()
	c.w.journal.end(c.journaled, end.outcome, end.message)
	c.w.grantPlaces()
}

func (c *openCall) sleep(seconds float64) {
	if seconds > 0 {
		ctx, cancel := context.WithTimeout(c.ctx, time.Duration(seconds*float64(time.Second)))
		defer cancel()
		c.await(ctx.Done())
	}
}

func (c *openCall) stall() {
	c.w.mu.Lock()
	released := c.w.journal.stall(c.journaled)
	c.w.mu.Unlock()
	c.await(released)
	c.w.mu.Lock()
	defer c.w.mu.Unlock()
	c.journaled.resume()
	c.journaled.mayStall = false
}

// awaitResume waits if the worker is paused, and reports whether it was.
func (c *openCall) awaitResume() bool {
	c.w.mu.Lock()
	resumed := c.w.resumed
	c.w.mu.Unlock()
	if resumed != nil {
		c.await(resumed)
	}
	return resumed != nil
}

// isOver reports whether the call was aborted, or its caller has gone.
func (c *openCall) isOver() bool { return c.journaled.aborted.Err() != nil || c.ctx.Err() != nil }

func (c *openCall) await(event <-chan struct{}) {
	select {
	case <-event:
	case <-c.journaled.aborted.Done():
	case <-c.ctx.Done():
	}
}

// fault is the ending that the rule asks for. An in-band error is left to the caller to send.
func (c *openCall) fault() ending {
	message := *cmp.Or(c.rule.Message, proto.String(defaultMessage))
	switch {
	case c.rule.Status != nil:
		return ending{"fault", message, status.Error(codes.Code(rpccode.Code_value[*c.rule.Status]), message)}
	case c.rule.Error != nil:
		return ending{outcome: "fault", message: message}
	case c.rule.DropAfterTokens != nil:
		return ending{outcome: "fault", err: errDrop}
	}
	return ending{outcome: "fault"}
}

// abandoned is the ending of a call whose caller has gone.
func abandoned(ctx context.Context) ending {
	if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) < deadlineSlack {
		return ending{outcome: "deadline", err: status.FromContextError(context.DeadlineExceeded).Err()}
	}
	return ending{outcome: "cancelled", err: status.FromContextError(context.Canceled).Err()}
}

// failsAfter returns the number of tokens after which the rule ends the call, or nil.
func failsAfter(rule *adminpb.Rule) *uint32 {
	switch {
	case rule.Status != nil, rule.Error != nil:
		return &rule.FailAfterTokens
	case rule.CutAfterTokens != nil:
		return rule.CutAfterTokens
	}
	return rule.DropAfterTokens
}

// failsAtOnce reports whether the rule ends the call before it asks for a running place.
func failsAtOnce(rule *adminpb.Rule) bool {
	return isZero(failsAfter(rule)) && !isZero(rule.StallAfterTokens)
}

func isZero(after *uint32) bool { return after != nil && *after == 0 }
