package scripted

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
	p := &playback{w: w, request: request, stream: stream}
	refusal := p.admit()
	var end ending
	if refusal != nil {
		end = ending{"error", refusal.Error(), status.Error(codes.InvalidArgument, refusal.Error())}
	} else {
		end = p.run()
	}
	if end.outcome != "" {
		p.record(end)
	}
	if end.err == errDrop {
		return p.drop()
	}
	return end.err
}

// An ending is a call's entry in the journal, and its status.
type ending struct {
	outcome, message string
	err              error
}

var errDrop = errors.New("the connection is to be dropped")

func (p *playback) admit() error {
	entry := describe(p.stream.Context(), "Generate", p.request)
	p.w.mu.Lock()
	defer p.w.mu.Unlock()
	isTaken := p.w.journal.find(entry.RequestId) != nil
	p.rule, entry.Rule = p.w.script.take(entry)
	p.call = p.w.journal.add(entry)
	if isTaken {
		return fmt.Errorf("request_id %q is still running", entry.RequestId)
	}
	if err := checkRequest(p.request); err != nil {
		return err
	}
	return checkSupported(p.request, len(p.rule.Outputs) > 0)
}

func (p *playback) record(end ending) {
	p.w.mu.Lock()
	defer p.w.mu.Unlock()
	p.w.journal.end(p.call, end.outcome, end.message)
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
