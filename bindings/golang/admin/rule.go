package admin

import (
	"fmt"
	"math"
	"time"

	rpccode "google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/grpc/codes"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
	"example.com/sglang-scheduler/bindings/golang/internal/optional"
)

// A Rule takes the Generate and Embed calls that meet all its conditions, unless an earlier rule
// does. A field left at zero has no effect.
//
// "After k tokens" counts the tokens of all samples, and 0 is before any message. If the output is
// shorter or is not streamed, it means before the complete.
type Rule struct {
	// RequestID matches only the call with this request id.
	RequestID string
	// Prompt matches a call whose whole prompt is this text, special tokens included.
	Prompt string
	// PromptPrefix matches a call whose prompt's text starts with this.
	PromptPrefix string
	// PromptContains matches a call whose prompt's text holds this anywhere.
	PromptContains string
	// PromptRegex matches a call if some part of its prompt's text matches this pattern, which has the
	// syntax of package regexp.
	PromptRegex string
	// PromptIDsPrefix matches a call whose prompt starts with these token ids.
	PromptIDsPrefix []uint32
	// Nth takes only the nth call, counted from 1, that meets the conditions above.
	Nth int
	// Times limits how many calls the rule takes.
	Times int
	// Probability takes each call by this chance, from 0 to 1. The same script picks the same calls in
	// every run, by their order of arrival.
	Probability *float64
	// Seed makes Probability pick other calls.
	Seed int

	// Text is what every sample says, followed by EOS. Set at most one of Text, Tokens and Outputs.
	// The request's stops and token limit still apply, and its constraint does not.
	Text string
	// Tokens are exactly what every sample says.
	Tokens []uint32
	// Outputs gives sample i its entry i. The list repeats if it is too short.
	Outputs []Output
	// Reasoning is a thought that each sample begins with, in the model's own markup. It does not go
	// with tokens.
	Reasoning string
	// ToolCalls end each sample, in the model's own markup. They do not go with tokens.
	ToolCalls []ToolCall
	// Logprobs gives token j of sample i the logprob Logprobs[i][j], from -10,000 to 0. A list that is
	// too short repeats, so {{-0.5}} sets them all.
	Logprobs [][]float64
	// Embedding is the vector that an Embed call gets, of any length. A rule with one takes no Generate
	// call, and a rule with any other field of this group takes no Embed call.
	Embedding []float32

	// Chunks gives the sizes of each streamed sample's first chunks. The rest have one token.
	Chunks []int
	// Interleave lists, by index, the order in which the samples send their chunks.
	Interleave []int

	// Delay is a wait before the request is run.
	Delay time.Duration
	// ChunkDelay is a wait after each chunk.
	ChunkDelay time.Duration
	// StallAfterTokens makes the call fall silent until [Client.ReleaseStalls] or an abort. It keeps
	// its running place meanwhile.
	StallAfterTokens *int

	// Status ends the call with this gRPC code. Set at most one of it and the next three fields.
	Status codes.Code
	// Error sends an error message with this HTTP code, and then ends the call with OK.
	Error int
	// CutAfterTokens ends the call with OK after this many tokens, but without the last message of each
	// sample, so the client finds the stream incomplete.
	CutAfterTokens *int
	// DropAfterTokens closes the TCP connection, with every call that it carries.
	DropAfterTokens *int

	// Message is the text of Status or Error.
	Message string
	// FailAfterTokens is how many tokens are sent before Status or Error.
	FailAfterTokens int

	// RepeatIndex sends the last message of the sample with this index twice, which breaks the protocol.
	RepeatIndex *int
	// UnknownIndex first sends a copy of the first message under this sample index, to play a server that
	// answers for a sample that nobody asked for.
	UnknownIndex *int

	// Unhealthy fails health checks from the rule's first call on, or at once if it has no
	// condition but Times, until the script is replaced. Calls are still served.
	Unhealthy bool
	// Load is what the worker reports from the same time as Unhealthy would, until another rule's takes
	// its place or the script is replaced. Calls are still admitted by the true load. A rule with
	// nothing but Load and Unhealthy takes no call.
	Load ReportedLoad
}

// encode checks only what the message cannot carry. The server checks the rest.
func (r Rule) encode() (*adminpb.Rule, error) {
	var e encoder
	message := &adminpb.Rule{
		RequestId:        optional.UnlessZero(r.RequestID),
		Prompt:           optional.UnlessZero(r.Prompt),
		PromptPrefix:     optional.UnlessZero(r.PromptPrefix),
		PromptContains:   optional.UnlessZero(r.PromptContains),
		PromptRegex:      optional.UnlessZero(r.PromptRegex),
		PromptIdsPrefix:  r.PromptIDsPrefix,
		Nth:              optional.UnlessZero(e.count("Nth", r.Nth)),
		Times:            optional.UnlessZero(e.count("Times", r.Times)),
		Probability:      r.Probability,
		Seed:             e.count("Seed", r.Seed),
		Outputs:          e.outputs(r),
		Reasoning:        optional.UnlessZero(r.Reasoning),
		Chunks:           e.counts("Chunks", r.Chunks),
		Interleave:       e.counts("Interleave", r.Interleave),
		DelayS:           r.Delay.Seconds(),
		ChunkDelayS:      r.ChunkDelay.Seconds(),
		StallAfterTokens: e.optional("StallAfterTokens", r.StallAfterTokens),
		Error:            optional.UnlessZero(e.count("Error", r.Error)),
		Message:          optional.UnlessZero(r.Message),
		FailAfterTokens:  e.count("FailAfterTokens", r.FailAfterTokens),
		CutAfterTokens:   e.optional("CutAfterTokens", r.CutAfterTokens),
		DropAfterTokens:  e.optional("DropAfterTokens", r.DropAfterTokens),
		RepeatIndex:      e.optional("RepeatIndex", r.RepeatIndex),
		UnknownIndex:     e.optional("UnknownIndex", r.UnknownIndex),
		Unhealthy:        r.Unhealthy,
		Load:             e.load(r.Load),
	}
	addReplies(message, r)
	if r.Status != codes.OK {
		message.Status = optional.UnlessZero(rpccode.Code(r.Status).String())
	}
	return message, e.err
}

// An encoder converts one rule's values, and remembers one that did not fit, so that its caller
// checks for an error only once.
type encoder struct{ err error }

func (e *encoder) count(field string, value int) uint32 {
	if value < 0 || int64(value) > math.MaxUint32 {
		e.err = fmt.Errorf("%s must be from 0 to %d, got %d", field, uint32(math.MaxUint32), value)
	}
	return uint32(value)
}

func (e *encoder) optional(field string, value *int) *uint32 {
	if value == nil {
		return nil
	}
	count := e.count(field, *value)
	return &count
}

func (e *encoder) counts(field string, values []int) (counts []uint32) {
	for _, value := range values {
		counts = append(counts, e.count(field, value))
	}
	return counts
}
