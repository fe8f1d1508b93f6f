// Package chat goes from messages to streamed text, by the model's own Jinja template.
//
// It is a module of its own, which needs a newer Go than the stubs do.
package chat

import (
	"context"
	"errors"
	"fmt"
	"iter"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/text"
	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

// A Client chats with one worker. It is safe for concurrent use.
type Client struct {
	text     *text.Client
	template *Template
	formats  *formats
}

// Dial is [text.Dial], then [NewClient].
func Dial(ctx context.Context, target string, options ...text.Option) (*Client, error) {
	inner, err := text.Dial(ctx, target, options...)
	if err != nil {
		return nil, err
	}
	client, err := NewClient(inner)
	if err != nil {
		inner.Close()
	}
	return client, err
}

// NewClient uses the chat template of inner's tokenizer.
func NewClient(inner *text.Client) (*Client, error) { return newClient(inner, NewTemplate) }

// NewClientWithTemplate uses Jinja text of the caller's own, so the model needs no template.
func NewClientWithTemplate(inner *text.Client, source string) (*Client, error) {
	return newClient(inner, func(t *tokenizer.Tokenizer) (*Template, error) { return ParseTemplate(t, source) })
}

func newClient(inner *text.Client, compile func(*tokenizer.Tokenizer) (*Template, error)) (*Client, error) {
	if inner.Tokenizer() == nil {
		return nil, errors.New("chat: the worker sends no tokenizer, and none can be loaded from the path that it names (text.WithTokenizer supplies one)")
	}
	template, err := compile(inner.Tokenizer())
	if err != nil {
		return nil, err
	}
	return &Client{text: inner, template: template, formats: newFormats(inner.Tokenizer(), template)}, nil
}

// Tokenizer returns the tokenizer in use.
func (c *Client) Tokenizer() *tokenizer.Tokenizer { return c.text.Tokenizer() }

// Text returns the text client on the same connection, for plain prompts and scores.
func (c *Client) Text() *text.Client { return c.text }

// Backend returns what the client sends its calls to, which has Health, Loads and Abort.
func (c *Client) Backend() text.Backend { return c.text.Backend() }

// Scheduler returns the token client that shares this client's connection, with a method for every
// RPC. It is nil if the backend is anything else, such as a pool.
func (c *Client) Scheduler() *scheduler.Client { return c.text.Scheduler() }

// Close closes the text client.
func (c *Client) Close() error { return c.text.Close() }

// Generate returns the assistant's next turn as raw text, which [Client.Reply] would parse. The request
// holds the options, and no InputIDs.
func (c *Client) Generate(ctx context.Context, conversation Conversation, request scheduler.Request) (*text.Result, error) {
	request, _, err := c.encode(conversation, request, true)
	if err != nil {
		return nil, err
	}
	return c.text.Generate(ctx, "", request)
}

// Stream yields the assistant's next turn as [text.Client.Stream] does.
func (c *Client) Stream(ctx context.Context, conversation Conversation, request scheduler.Request) iter.Seq2[text.Event, error] {
	return func(yield func(text.Event, error) bool) {
		request, _, err := c.encode(conversation, request, true)
		if err != nil {
			yield(text.Event{}, err)
			return
		}
		c.text.Stream(ctx, "", request)(yield)
	}
}

func (c *Client) encode(conversation Conversation, request scheduler.Request, mustShowTools bool) (_ scheduler.Request, prompt string, err error) {
	if len(request.InputIDs) > 0 {
		return request, "", fmt.Errorf("%w: a conversation and InputIDs are both set", scheduler.ErrInvalidRequest)
	}
	if images := conversation.images(); len(images) > 0 {
		if len(request.Images) > 0 {
			return request, "", fmt.Errorf("%w: both the messages and the request have Images", scheduler.ErrInvalidRequest)
		}
		request.Images = images
	}
	prompt, err = c.template.render(conversation, mustShowTools)
	if err == nil {
		// The template has written BOS if the model wants it.
		request.InputIDs, err = c.Tokenizer().Encode(prompt, false)
	}
	return request, prompt, err
}
