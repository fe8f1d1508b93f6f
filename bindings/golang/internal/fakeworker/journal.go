package fakeworker

import (
	"context"
	"slices"
	"strings"

	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

// These limits bound the journal's memory.
const (
	maxCalls     = 1024
	maxKeptBytes = 64 << 10
)

// A journal keeps the latest calls, and every call that is still open. The worker's lock guards it.
type journal struct {
	latest []*journaledCall
	// open holds the calls that have not ended, however old they are.
	open    []*journaledCall
	arrived uint32
	// changed is closed and replaced at each change, which wakes those who wait for one.
	changed chan struct{}
}

// A journaledCall is a call's entry, with the means to abort or release it from another goroutine.
// The worker's lock guards its fields.
type journaledCall struct {
	entry   *adminpb.Call
	aborted context.Context
	abort   context.CancelFunc
	// release is nil unless the call is stalled.
	release chan struct{}
	// mayStall is true until a stall that the rule asks for is over.
	mayStall bool
	// promptTokens is known even if the prompt was too large to keep.
	promptTokens int
	// claim is zero until the call asks for running places, and again once its stall is over.
	claim claim
}

type request interface {
	proto.Message
	GetRequestId() string
	GetTokenized() *sglangpb.TokenizedInput
}

func describe(ctx context.Context, rpc string, r request) *adminpb.Call {
	ids := r.GetTokenized().GetInputIds()
	entry := &adminpb.Call{
		Rpc: rpc, RequestId: r.GetRequestId(), PromptIds: ids, Prompt: decode(ids),
		Outcome: "running", Metadata: map[string]string{},
	}
	if proto.Size(r) <= maxKeptBytes {
		// The text is empty if JSON cannot hold the request.
		text, _ := protojson.MarshalOptions{UseProtoNames: true}.Marshal(r)
		entry.RequestJson = string(text)
	}
	headers, _ := metadata.FromIncomingContext(ctx)
	for key, values := range headers {
		isTransport := key == "content-type" || strings.HasPrefix(key, ":") || strings.HasPrefix(key, "grpc-")
		if key != "authorization" && !isTransport && !strings.HasSuffix(key, "-bin") {
			entry.Metadata[key] = strings.ToValidUTF8(values[len(values)-1], "\uFFFD")
		}
	}
	return entry
}

func (j *journal) add(entry *adminpb.Call) *journaledCall {
	c := &journaledCall{entry: entry, promptTokens: len(entry.PromptIds)}
	if entry.RequestJson == "" {
		entry.PromptIds, entry.Prompt = nil, ""
	}
	j.arrived++
	entry.Number = uint64(j.arrived)
	c.aborted, c.abort = context.WithCancel(context.Background())
	j.open = append(j.open, c)
	j.latest = append(j.latest[max(0, len(j.latest)+1-maxCalls):], c)
	j.notify()
	return c
}

func (j *journal) end(c *journaledCall, outcome, message string) {
	c.entry.Outcome, c.entry.Message = outcome, message
	j.open = slices.DeleteFunc(j.open, func(other *journaledCall) bool { return other == c })
	j.notify()
}

func (j *journal) find(requestID string) *journaledCall {
	for _, c := range j.open {
		if c.entry.RequestId == requestID {
			return c
		}
	}
	return nil
}

func (j *journal) abortAll() {
	for _, c := range j.open {
		c.abort()
	}
}

func (j *journal) stall(c *journaledCall) <-chan struct{} {
	c.entry.Outcome, c.release = "stalled", make(chan struct{})
	j.notify()
	return c.release
}

// resume lets c go on, and reports whether it was stalled.
func (c *journaledCall) resume() bool {
	if c.release == nil {
		return false
	}
	close(c.release)
	c.entry.Outcome, c.release, c.claim = "running", nil, claim{}
	return true
}

func (j *journal) reached(least *adminpb.ReadJournalRequest) bool {
	var stalled uint32
	for _, c := range j.open {
		if c.release != nil {
			stalled++
		}
	}
	return j.arrived >= least.Arrived && j.arrived-uint32(len(j.open)) >= least.Ended && stalled >= least.Stalled
}

func (j *journal) snapshot() *adminpb.ReadJournalResponse {
	reply := &adminpb.ReadJournalResponse{}
	for _, c := range j.latest {
		reply.Calls = append(reply.Calls, proto.CloneOf(c.entry))
	}
	return reply
}

func (j *journal) notify() {
	close(j.changed)
	j.changed = make(chan struct{})
}
