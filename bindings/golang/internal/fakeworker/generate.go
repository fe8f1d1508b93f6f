package fakeworker

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

// A client whose deadline passes cancels the call, and that can arrive just before our own timer.
const deadlineSlack = 50 * time.Millisecond

func (w *worker) Generate(request *sglangpb.GenerateRequest, stream sglangpb.SglangScheduler_GenerateServer) error {
	c := &scriptedCall{w: w, request: request, stream: stream}
	refusal := c.admit()
	var end ending
	if refusal != nil {
		end = ending{"error", refusal.Error(), status.Error(codes.InvalidArgument, refusal.Error())}
	} else {
		end = c.run()
	}
	if end.outcome != "" {
		c.record(end)
	}
	if end.err == errDrop {
		return c.drop()
	}
	return end.err
}

// An ending is a call's entry in the journal, and its status.
type ending struct {
	outcome, message string
	err              error
}

var errDrop = errors.New("the connection is to be dropped")

func (c *scriptedCall) admit() error {
	entry := describe(c.stream.Context(), "Generate", c.request)
	c.w.mu.Lock()
	defer c.w.mu.Unlock()
	isTaken := c.w.journal.find(entry.RequestId) != nil
	c.rule, entry.Rule = c.w.script.take(entry)
	c.journaled = c.w.journal.add(entry)
	if isTaken {
		return fmt.Errorf("request_id %q is still running", entry.RequestId)
	}
	if err := checkRequest(c.request); err != nil {
		return err
	}
	return checkSupported(c.request, len(c.rule.Outputs) > 0)
}

func (c *scriptedCall) record(end ending) {
	c.w.mu.Lock()
	defer c.w.mu.Unlock()
	c.w.journal.end(c.journaled, end.outcome, end.message)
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
