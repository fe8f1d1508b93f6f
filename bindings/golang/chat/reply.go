package chat

import (
	"context"
	"fmt"
	"iter"
	"slices"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/replies"
	"example.com/sglang-scheduler/bindings/golang/internal/serving"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/text"
	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

// A ReplyOption configures one call of [Client.Reply] or [Client.StreamReply].
type ReplyOption func(*replySettings)

type replySettings struct {
	toolParser, reasoningParser string
	toolChoice                  ToolChoice
}

// WithToolParser names the format of the model's tool calls, as SGLang does. By default it comes
// from the checkpoint's response_template, or else from the chat template.
func WithToolParser(name string) ReplyOption {
	return func(s *replySettings) { s.toolParser = name }
}

// WithReasoningParser names the format of the model's reasoning, as SGLang's --reasoning-parser does.
// By default it comes from the checkpoint's response_template, or else from the chat template.
func WithReasoningParser(name string) ReplyOption {
	return func(s *replySettings) { s.reasoningParser = name }
}

// Reply returns the assistant's next turn, with each sample split into its text, its reasoning and its
// tool calls. The request holds the sampling options, and no prompt.
func (c *Client) Reply(ctx context.Context, conversation Conversation, request scheduler.Request, options ...ReplyOption) (*Result, error) {
	var result *Result
	for event, err := range c.StreamReply(ctx, conversation, request, options...) {
		if err != nil {
			return nil, err
		}
		result = event.Result
	}
	return result, nil
}

// StreamReply yields the assistant's next turn as it is made, split as [Client.Reply] splits it. What
// an event holds is never taken back, and does not depend on how the reply was cut into tokens.
func (c *Client) StreamReply(ctx context.Context, conversation Conversation, request scheduler.Request, options ...ReplyOption) iter.Seq2[Event, error] {
	var settings replySettings
	for _, option := range options {
		option(&settings)
	}
	return func(yield func(Event, error) bool) {
		call, err := c.prepare(conversation, request, settings)
		if err != nil {
			yield(Event{}, err)
			return
		}
		for raw, err := range c.text.Keeping(call.reading.Markers...).Stream(serving.WithFit(ctx, call.fit), "", call.request) {
			if err != nil {
				yield(Event{}, err)
				return
			}
			if !yield(call.feed(raw), nil) {
				return
			}
		}
	}
}

// prepare renders the prompt into the request, and settles how the reply is to be read.
func (c *Client) prepare(conversation Conversation, request scheduler.Request, settings replySettings) (*replyCall, error) {
	if settings.toolChoice == ToolChoiceNone {
		conversation.Tools = nil
	}
	forced, err := settings.toolChoice.forcedCalls(conversation.Tools, request)
	if err != nil {
		return nil, err
	}
	if len(conversation.Tools) > 0 && hasConstraint(request) {
		return nil, fmt.Errorf("%w: a constraint cannot be combined with tools, since it would rule out their calls; ToolChoiceNone leaves them out", scheduler.ErrInvalidRequest)
	}
	request, prompt, err := c.encode(conversation, request, forced == nil)
	if err != nil {
		return nil, err
	}
	tools := conversation.toolSchemas()
	choice, err := c.formats.model(tools).Choose(settings.toolParser, settings.reasoningParser)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", scheduler.ErrInvalidRequest, err)
	}
	if len(tools) > 0 && forced == nil && !choice.KnowsCalls {
		c.formats.warnOfUnknownCalls()
	}
	reading := choice.After(prompt, conversation.prefill(), tools, forced != nil)
	call := &replyCall{tokenizer: c.Tokenizer(), request: request, reading: reading, parsers: map[int]*replies.Parser{}}
	call.fit = func(server serving.Server, sent *scheduler.Request) error {
		if forced != nil {
			// This undoes the form for another worker. A forced call has no other constraint.
			sent.StructuralTag, sent.JSONSchema, sent.RequireReasoning = "", "", request.RequireReasoning
			force(server, sent, forced, choice, reading, settings.reasoningParser != "")
		} else if reading.OpensThinking && hasConstraint(*sent) {
			// The server need only know of an open thought if it is to delay a constraint.
			sent.RequireReasoning = true
		}
		call.request.RequireReasoning = sent.RequireReasoning
		return nil
	}
	return call, nil
}

// A replyCall turns one stream's raw events into parsed ones. It belongs to the goroutine that reads
// the stream.
type replyCall struct {
	tokenizer *tokenizer.Tokenizer
	request   scheduler.Request
	reading   replies.Reading
	parsers   map[int]*replies.Parser
	// fit completes the request once the worker is known.
	fit serving.Fit
}

func (c *replyCall) feed(raw text.Event) Event {
	parser := c.parsers[raw.Index]
	if parser == nil {
		parser = c.reading.NewParser(c.request.RequireReasoning)
		c.parsers[raw.Index] = parser
	}
	event := Event{Index: raw.Index, TokenIDs: raw.TokenIDs, Logprobs: raw.Logprobs, Usage: raw.Usage}
	var delta replies.Delta
	if raw.Completion == nil {
		delta = parser.Push(raw.Text)
	} else {
		delta = parser.Finish(raw.Text, c.trimmedStop(&raw.Completion.Completion))
		event.Completion = new(c.parsed(raw.Completion.Completion))
	}
	event.Text, event.Reasoning, event.ToolCalls = delta.Text, delta.Reasoning, toolCalls(delta.Calls)
	if whole := raw.Result; whole != nil {
		event.Result = &Result{RequestID: whole.RequestID, PromptLogprobs: whole.PromptLogprobs, Usage: whole.Usage, WeightVersions: whole.WeightVersions}
		for _, sample := range whole.Completions {
			event.Result.Completions = append(event.Result.Completions, c.parsed(sample.Completion))
		}
	}
	return event
}

func (c *replyCall) parsed(sample scheduler.Completion) Completion {
	all := c.parsers[sample.Index].All()
	return Completion{sample, all.Text, all.Reasoning, toolCalls(all.Calls)}
}

// trimmedStop returns the stop string or stop token that a sample's text leaves out.
func (c *replyCall) trimmedStop(sample *scheduler.Completion) string {
	if sample.FinishReason != "stop" || sample.MatchedStop != "" || len(sample.TokenIDs) == 0 {
		return sample.MatchedStop
	}
	if last := sample.TokenIDs[len(sample.TokenIDs)-1]; c.tokenizer.IsSpecial(last) || slices.Contains(c.request.StopTokenIDs, last) {
		return c.tokenizer.NewDecoder(false).Push(last)
	}
	return ""
}
