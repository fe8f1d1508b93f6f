package chat

import (
	"errors"
	"fmt"
	"maps"
	"strings"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/jinja"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

// ErrTemplateLimit matches the error for a template that takes too many steps or too much memory.
var ErrTemplateLimit = jinja.ErrLimit

// A Template renders prompts as transformers' apply_chat_template does, byte for byte, or returns an
// error. It is safe for concurrent use.
type Template struct {
	plain, withTools *jinja.Template
	namedTokens      map[string]string
}

// NewTemplate compiles the chat template that came with t.
func NewTemplate(t *tokenizer.Tokenizer) (*Template, error) {
	sources := t.ChatTemplates()
	if sources["default"] == "" {
		return nil, fmt.Errorf("chat: the model has no chat template: %w", errors.ErrUnsupported)
	}
	plain, err := jinja.Compile(sources["default"])
	withTools := plain
	if err == nil && sources["tool_use"] != "" {
		withTools, err = jinja.Compile(sources["tool_use"])
	}
	if err != nil {
		return nil, fmt.Errorf("chat: the model's template is invalid: %w", err)
	}
	return &Template{plain, withTools, t.NamedTokens()}, nil
}

// ParseTemplate compiles Jinja text of the caller's own. It sees t's named tokens, such as bos_token.
func ParseTemplate(t *tokenizer.Tokenizer, source string) (*Template, error) {
	if !strings.Contains(source, "{") { // A name or a path would become the whole prompt.
		return nil, fmt.Errorf("%w: the template must be Jinja text, got %.80q", scheduler.ErrInvalidRequest, source)
	}
	compiled, err := jinja.Compile(source)
	if err != nil {
		return nil, fmt.Errorf("%w: the template is invalid: %w", scheduler.ErrInvalidRequest, err)
	}
	return &Template{compiled, compiled, t.NamedTokens()}, nil
}

// Render returns the prompt for the assistant's next turn. Encode it without adding special tokens.
//
// A conversation that is malformed, or that the template refuses, is [scheduler.ErrInvalidRequest].
// A tool or an image that the template has no place for is [errors.ErrUnsupported], as is Jinja that
// would not render as in Python. A template that runs away is [ErrTemplateLimit].
func (t *Template) Render(conversation Conversation) (string, error) {
	return t.render(conversation, true)
}

func (t *Template) render(conversation Conversation, mustShowTools bool) (string, error) {
	variables, toolNames, err := conversation.variables()
	if err = errors.Join(conversation.check(), err); err != nil {
		return "", fmt.Errorf("%w: %w", scheduler.ErrInvalidRequest, err)
	}
	bound := boundTemplate{Template: t.plain, variables: map[string]any{}}
	for name, token := range t.namedTokens {
		bound.variables[name] = token
	}
	if maps.Copy(bound.variables, variables); len(toolNames) > 0 {
		bound.Template = t.withTools
	}
	bound.calls = bound.fitCalls(conversation.Messages)
	if conversation.Messages, err = bound.fitContent(conversation); err != nil {
		return "", err
	}
	bound.fitThoughts(conversation.Messages)
	prompt, err := bound.prompt(conversation)
	if err != nil || len(toolNames) == 0 || !mustShowTools {
		return prompt, err
	}
	// A message may hold a tool's name too. A template that fails without tools has read them.
	bound.Template, bound.variables["tools"] = t.plain, nil
	bare, _ := bound.prompt(conversation)
	for _, name := range toolNames {
		if prompt == bare || !strings.Contains(prompt, name) {
			return "", fmt.Errorf("chat: the model's template leaves out the tool %q: %w", name, errors.ErrUnsupported)
		}
	}
	return prompt, nil
}

// A boundTemplate has all its variables but the messages. It belongs to one call of Render.
type boundTemplate struct {
	*jinja.Template
	variables map[string]any
	calls     callForm
}

func (b boundTemplate) prompt(conversation Conversation) (string, error) {
	if conversation.continues() {
		return b.renderOpen(conversation)
	}
	return b.render(conversation.Messages)
}

func (b boundTemplate) render(messages []Message) (_ string, err error) {
	if b.variables["messages"], err = messagesValue(messages, b.calls); err != nil {
		return "", fmt.Errorf("%w: %w", scheduler.ErrInvalidRequest, err)
	}
	prompt, err := b.Render(b.variables)
	if errors.Is(err, ErrTemplateLimit) || errors.Is(err, errors.ErrUnsupported) {
		return "", fmt.Errorf("chat: %w", err)
	}
	if err != nil {
		return "", fmt.Errorf("%w: the chat template refuses these messages: %w", scheduler.ErrInvalidRequest, err)
	}
	return prompt, nil
}
