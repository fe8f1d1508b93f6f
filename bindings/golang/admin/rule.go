package admin

import (
	"errors"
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
	// Conditions. The prompt's text includes its special tokens.
	RequestID       string
	Prompt          string
	PromptPrefix    string
	PromptContains  string
	PromptIDsPrefix []uint32
	Nth             int // only the nth call, from 1, that meets the conditions above
	Times           int // at most so many calls

	// What is said; set at most one. The request's stops and token limit still apply, and its
	// constraint does not.
	Text    string   // by every sample, followed by EOS
	Tokens  []uint32 // by every sample, exactly
	Outputs []Output // entry i by sample i; the list repeats

	Chunks     []int // the sizes of each streamed sample's first chunks; the rest have one token
	Interleave []int // whose turn it is to send a chunk, by sample index

	Delay            time.Duration // before the request is run
	ChunkDelay       time.Duration // after each chunk
	StallAfterTokens *int          // falls silent until [Client.ReleaseStalls] or an abort

	// How the call ends; set at most one.
	Status          codes.Code
	Error           int  // an in-band error with this HTTP code, and then OK
	CutAfterTokens  *int // OK, without the completes that are due
	DropAfterTokens *int // closes the TCP connection, with every call that it carries

	Message         string // the text of Status or Error
	FailAfterTokens int    // when Status or Error comes

	RepeatIndex  *int // sends this sample's complete twice
	UnknownIndex *int // first sends a copy of the first message under this index

	// Unhealthy fails health checks from the rule's first call on, or at once if it has no
	// condition but Times, until the script is replaced. Calls are still served.
	Unhealthy bool
}

// An Output is what one sample says: exactly Tokens if there are any, or else Text and then EOS.
// A rule's outputs are all of one kind.
type Output struct {
	Text   string
	Tokens []uint32
}

// encode checks only what the message cannot carry. The server checks the rest.
func (r Rule) encode() (*adminpb.Rule, error) {
	var e encoder
	message := &adminpb.Rule{
		RequestId:        optional.UnlessZero(r.RequestID),
		Prompt:           optional.UnlessZero(r.Prompt),
		PromptPrefix:     optional.UnlessZero(r.PromptPrefix),
		PromptContains:   optional.UnlessZero(r.PromptContains),
		PromptIdsPrefix:  r.PromptIDsPrefix,
		Nth:              optional.UnlessZero(e.count("Nth", r.Nth)),
		Times:            optional.UnlessZero(e.count("Times", r.Times)),
		Outputs:          e.outputs(r),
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
	}
	if r.Status != codes.OK {
		message.Status = optional.UnlessZero(rpccode.Code(r.Status).String())
	}
	return message, e.err
}

// An encoder remembers a value that did not fit.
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

func (e *encoder) outputs(r Rule) (messages []*adminpb.Output) {
	outputs := r.Outputs
	if r.Text != "" || len(r.Tokens) > 0 {
		if len(outputs) > 0 {
			e.err = errors.New("set only one of Text, Tokens and Outputs")
		}
		outputs = []Output{{r.Text, r.Tokens}}
	}
	for _, output := range outputs {
		message := &adminpb.Output{Content: &adminpb.Output_Text{Text: output.Text}}
		if len(output.Tokens) > 0 {
			if output.Text != "" {
				e.err = errors.New("set only one of Text and Tokens")
			}
			message.Content = &adminpb.Output_Tokens{Tokens: &adminpb.TokenIds{Ids: output.Tokens}}
		}
		messages = append(messages, message)
	}
	return messages
}
