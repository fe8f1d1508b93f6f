package text

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strings"
	"unicode/utf8"

	"example.com/sglang-scheduler/bindings/golang/internal/serving"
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
	if request.Text != "" {
		return fmt.Errorf("%w: Text is set, but this package takes the prompt as an argument", scheduler.ErrInvalidRequest)
	}
	if c.tokenizer == nil {
		return c.runOnServer(ctx, prompt, request, emit)
	}
	if err := c.prepare(prompt, &request); err != nil {
		return err
	}
	call := &call{client: c, request: &request, samples: map[int]*sample{}}
	fit, sent := call.fit(ctx), request
	// A pool fits the request again for each worker that it tries, and one of them may take it.
	if err := fit(c.server, &sent); err != nil && c.Scheduler() != nil {
		return err
	}
	ctx, cancel := context.WithCancel(serving.WithFit(ctx, fit))
	defer cancel()
	scoresPrompt := request.PromptLogprobs || request.PromptLogprobsFrom > 0
	// Package scheduler hands over prompt logprobs only when a call ends. So if a stop string ends the
	// last sample on this side, its event waits here until the cancelled call has wound down.
	var waiting Event
	for tokens, err := range c.tokens.Stream(ctx, sent) {
		if waiting.Result != nil {
			if soFar := resultSoFar(tokens, err); soFar != nil {
				waiting.Result.PromptLogprobs = soFar.PromptLogprobs
			}
			continue
		}
		if err != nil {
			return err
		}
		event, ok := call.feed(tokens)
		endsEarly := event.Result != nil && call.anyCut
		if endsEarly && scoresPrompt && tokens.Result == nil {
			waiting = event
			cancel()
		} else if ok && !emit(event) || endsEarly {
			return nil // The server may still be generating, and leaving the loop cancels the call.
		}
	}
	if waiting.Result == nil {
		return nil
	}
	if waiting.Result.PromptLogprobs == nil {
		return unsupported(call.server, "PromptLogprobs", "it had sent nothing for it when a stop string ended the call")
	}
	emit(waiting)
	return nil
}

// resultSoFar returns the whole or partial result that the end of a stream carries, or nil before it.
func resultSoFar(event scheduler.Event, err error) *scheduler.Result {
	if failure := new(scheduler.ServerError); errors.As(err, &failure) {
		return failure.Partial
	}
	if cut := new(scheduler.IncompleteStreamError); errors.As(err, &cut) {
		return cut.Partial
	}
	return event.Result
}

func unsupported(server serving.Server, option, reason string) error {
	return &scheduler.UnsupportedError{Option: option, Protocol: scheduler.Protocol(server.Name), Reason: reason}
}

// prepare tokenizes the prompt into request, and checks what package scheduler will not get to see.
func (c *Client) prepare(prompt string, request *scheduler.Request) (err error) {
	if len(request.InputIDs) == 0 {
		if request.InputIDs, err = c.encodePrompt(prompt); err != nil {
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
	if request.RequestID == "" { // A cancelled call has no result to learn it from.
		var random [16]byte
		rand.Read(random[:])
		request.RequestID = fmt.Sprintf("%x", random)
	}
	return nil
}

// encodePrompt adds the special tokens, but no BOS beside one that the prompt begins with.
func (c *Client) encodePrompt(prompt string) ([]uint32, error) {
	ids, err := c.tokenizer.Encode(prompt, true)
	bos := c.tokenizer.NamedTokens()["bos_token"]
	if err != nil || bos == "" || !strings.HasPrefix(prompt, bos) {
		return ids, err
	}
	// This shows whether the tokenizer adds BOS at all, as a prompt may hold two of its own.
	other, err := c.tokenizer.Encode("a", true)
	if id, ok := c.tokenizer.TokenID(bos); ok && slices.Index(other, id) == 0 && len(ids) > 1 && ids[1] == id {
		ids = ids[1:]
	}
	return ids, err
}

// A call turns one stream's token events into text events. It belongs to the goroutine that reads
// the stream, and it passes on nothing of a sample after that sample's end.
type call struct {
	client  *Client
	request *scheduler.Request
	samples map[int]*sample
	// server is the worker that the call goes to, and matchesStops says that the stop strings are left
	// to this side.
	server       serving.Server
	matchesStops bool
	// ended counts the samples that have ended, and tokens the tokens that were passed on.
	ended, tokens int
	// anyCut is true once this side has ended a sample that the server may still be generating.
	anyCut bool
}

// A sample is what a call knows of one of its samples.
type sample struct {
	text *sampleText
	// stops is nil if the server matches the stop strings.
	stops *ownStops
	// completion is nil until the sample has ended.
	completion *Completion
}

// fit returns the function that suits the request to a worker, after any Fit that ctx carries. A backend
// of the user's own may have changed the request, or may send others under the same context, so it
// touches only this call's request, and only what depends on the worker.
func (c *call) fit(ctx context.Context) serving.Fit {
	return func(server serving.Server, sent *scheduler.Request) error {
		if sent.RequestID != c.request.RequestID || !slices.Equal(sent.InputIDs, c.request.InputIDs) {
			return nil
		}
		if err := serving.Apply(ctx, server, sent); err != nil {
			return err
		}
		c.server = server
		// This side knows only the caller's stop strings. Once it has taken them on it keeps them, since
		// the backend may still hold a request without them.
		if !slices.Equal(sent.Stop, c.request.Stop) || !c.matchesStops && server.MatchesStops(len(sent.Stop), server.Args) {
			return nil
		}
		if option := sentOnlyAtTheEnd(sent); option != "" {
			// Where the protocol lacks the option altogether, package scheduler names that as the reason.
			if slices.Contains(server.Lacks, option) {
				return nil
			}
			return unsupported(server, "Stop", "it cannot match these strings, and a match in the client cancels the call before "+option+" arrive")
		}
		c.matchesStops, sent.Stop = true, nil
		return nil
	}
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
	s.completion = &Completion{Completion: *tokens.Completion, Text: s.text.text()}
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
		c.samples[index] = &sample{text: newSampleText(t, c.request, c.client.keepSpecials, c.client.markers)}
		if c.matchesStops {
			c.samples[index].stops = &ownStops{raw: t.NewDecoderAfter(c.request.InputIDs, false), matcher: stopMatcher{stops: c.request.Stop}}
		}
	}
	return c.samples[index]
}

// sentOnlyAtTheEnd names an option of r whose results come only in a sample's last message, if any.
func sentOnlyAtTheEnd(r *scheduler.Request) string {
	switch {
	case r.HiddenStates:
		return "HiddenStates"
	case r.RoutedExperts || r.RoutedExpertsFrom != 0:
		return "RoutedExperts"
	}
	return ""
}
