package text

import (
	"context"
	"crypto/rand"
	"fmt"
	"iter"
	"slices"
	"unicode/utf8"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// Generate runs [Client.Stream] to its end and returns every sample.
func (c *Client) Generate(ctx context.Context, prompt string, request scheduler.Request) (*Result, error) {
	var result *Result
	for event, err := range c.Stream(ctx, prompt, request) {
		if err != nil {
			return nil, err
		}
		result = event.Result
	}
	return result, nil
}

// Stream continues prompt, and yields the samples' text as it is made, interleaved. An error is the
// last thing yielded. Leaving the loop or cancelling ctx ends the work on the server.
//
// The request holds the options. To start from ids, set its InputIDs and leave prompt empty.
func (c *Client) Stream(ctx context.Context, prompt string, request scheduler.Request) iter.Seq2[Event, error] {
	return func(yield func(Event, error) bool) {
		if err := c.run(ctx, prompt, request, func(event Event) bool { return yield(event, nil) }); err != nil {
			yield(Event{}, err)
		}
	}
}

func (c *Client) run(ctx context.Context, prompt string, request scheduler.Request, emit func(Event) bool) error {
	if err := c.prepare(prompt, &request); err != nil {
		return err
	}
	sent := request
	if c.matchesStops(&request) {
		sent.Stop = nil
	}
	call := &call{client: c, request: &request, samples: map[int]*sample{}}
	for tokens, err := range c.tokens.Stream(ctx, sent) {
		if err != nil {
			return err
		}
		event, ok := call.feed(tokens)
		if ok && !emit(event) {
			return nil
		}
		if event.Result != nil && call.anyCut {
			return nil // The server would go on, so leaving the loop cancels the call.
		}
	}
	return nil
}

// matchesStops reports whether the request's stop strings are left to this side.
func (c *Client) matchesStops(request *scheduler.Request) bool {
	return !c.dialect.MatchesStops(len(request.Stop), c.serverArgs)
}

func (c *Client) prepare(prompt string, request *scheduler.Request) (err error) {
	if len(request.InputIDs) == 0 {
		if request.InputIDs, err = c.tokenizer.Encode(prompt, true); err != nil {
			return fmt.Errorf("%w: %w", scheduler.ErrInvalidRequest, err)
		}
		if len(request.InputIDs) == 0 {
			return fmt.Errorf("%w: the prompt is empty", scheduler.ErrInvalidRequest)
		}
	} else if prompt != "" {
		return fmt.Errorf("%w: the prompt and InputIDs are both set", scheduler.ErrInvalidRequest)
	}
	if i := slices.IndexFunc(request.Stop, func(s string) bool { return s == "" || !utf8.ValidString(s) }); i >= 0 {
		return fmt.Errorf("%w: Stop[%d] is empty or not UTF-8", scheduler.ErrInvalidRequest, i)
	}
	needsEnd := request.PromptLogprobs || request.PromptLogprobsFrom > 0 || request.HiddenStates
	if c.matchesStops(request) && needsEnd {
		return &scheduler.UnsupportedError{
			Option:   "Stop",
			Protocol: scheduler.Protocol(c.dialect.Name),
			Reason:   "it cannot match these strings, and a match in the client cancels the call before prompt logprobs or hidden states arrive",
		}
	}
	if request.RequestID == "" { // A cancelled call has no result to learn it from.
		var random [16]byte
		rand.Read(random[:])
		request.RequestID = fmt.Sprintf("%x", random)
	}
	return nil
}

// A call turns one stream's token events into text events.
type call struct {
	client        *Client
	request       *scheduler.Request
	samples       map[int]*sample
	ended, tokens int
	anyCut        bool
}

type sample struct {
	text       *sampleText
	stops      *ownStops // nil if the server matches them
	completion *Completion
}

// feed returns false for what follows a stop string that the server knows nothing of.
func (c *call) feed(tokens scheduler.Event) (Event, bool) {
	s := c.sample(tokens.Index)
	if s.completion != nil {
		return Event{}, false
	}
	if s.stops != nil && s.stops.cut(&tokens) {
		c.anyCut = true
	}
	c.tokens += len(tokens.TokenIDs)
	event := Event{Index: tokens.Index, TokenIDs: tokens.TokenIDs, Logprobs: tokens.Logprobs, Usage: tokens.Usage}
	if s.stops != nil {
		event.Usage.CompletionTokens = c.tokens
	}
	event.Text = s.text.push(tokens.TokenIDs, tokens.Completion)
	if tokens.Completion == nil {
		return event, true
	}
	s.completion = &Completion{Completion: *tokens.Completion, Text: s.text.all.String()}
	event.Completion = s.completion
	if c.ended++; c.ended == max(c.request.N, 1) {
		event.Result = &Result{RequestID: c.request.RequestID, Usage: event.Usage}
		for index := range c.ended {
			event.Result.Completions = append(event.Result.Completions, *c.samples[index].completion)
		}
		if tokens.Result != nil {
			event.Result.PromptLogprobs = tokens.Result.PromptLogprobs
			event.Result.WeightVersions = tokens.Result.WeightVersions
		}
	}
	return event, true
}

func (c *call) sample(index int) *sample {
	if c.samples[index] == nil {
		t := c.client.tokenizer
		c.samples[index] = &sample{text: newSampleText(t, c.request, c.client.keepSpecials)}
		if c.client.matchesStops(c.request) {
			c.samples[index].stops = &ownStops{raw: t.NewDecoder(false), matcher: stopMatcher{stops: c.request.Stop}}
		}
	}
	return c.samples[index]
}
