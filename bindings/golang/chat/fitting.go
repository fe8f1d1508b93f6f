package chat

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/jinja"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

const (
	// Rendering this unlikely word shows which kinds of content a template takes.
	contentProbe = "Zq7probe"
	// openEnd follows the text to continue, and a space follows it, unless the template trims that text.
	openEnd = "Zq7continue"
)

// fitContent returns the messages with the kind of content that the template takes. Given another
// kind, a template may drop the text unnoticed.
func (b boundTemplate) fitContent(conversation Conversation) ([]Message, error) {
	takesParts, err := b.shows(Message{Parts: []Part{{Text: contentProbe}}})
	if err != nil {
		return nil, err
	}
	if !takesParts && len(conversation.images()) > 0 {
		return nil, fmt.Errorf("chat: the model's template has no place for images: %w", errors.ErrUnsupported)
	}
	takesText := true
	if takesParts {
		takesText, err = b.shows(Message{Content: contentProbe})
	}
	messages := slices.Clone(conversation.Messages)
	for i, message := range messages {
		if !takesParts && len(message.Parts) > 0 {
			var texts []string
			for _, part := range message.Parts {
				texts = append(texts, part.Text)
			}
			messages[i].Content, messages[i].Parts = strings.Join(texts, "\n"), nil
		} else if !takesText && len(message.Parts) == 0 {
			messages[i].Content, messages[i].Parts = "", []Part{{Text: message.Content}}
		}
	}
	return messages, err
}

// shows reports whether the template writes the probe as text, and not as part of a printed list.
func (b boundTemplate) shows(probe Message) (bool, error) {
	probe.Role = "user"
	prompt, err := b.render([]Message{probe})
	if errors.Is(err, scheduler.ErrInvalidRequest) {
		return false, nil
	}
	isQuoted := strings.Contains(prompt, "'"+contentProbe+"'") || strings.Contains(prompt, `"`+contentProbe+`"`)
	return strings.Contains(prompt, contentProbe) && !isQuoted, err
}

// A callForm is how a template wants a turn with calls. Only DeepSeek's need more than the zero value.
type callForm struct{ argumentsAsText, nullContent bool }

// fitCalls returns the first form in which the template writes a call.
func (b boundTemplate) fitCalls(messages []Message) callForm {
	if !slices.ContainsFunc(messages, func(message Message) bool { return len(message.ToolCalls) > 0 }) {
		return callForm{}
	}
	call := ToolCall{ID: "call00001", Function: FunctionCall{Name: contentProbe}}
	probe := []Message{{Role: "user", Content: "Go."}, {Role: "assistant", ToolCalls: []ToolCall{call}}}
	for _, b.calls = range []callForm{{}, {argumentsAsText: true}, {argumentsAsText: true, nullContent: true}} {
		if prompt, _ := b.render(probe); strings.Contains(prompt, contentProbe) {
			return b.calls
		}
	}
	return callForm{}
}

// fitThoughts changes the messages in place. gpt-oss writes both a thought and text before a call, but
// its template takes only one.
func (b boundTemplate) fitThoughts(messages []Message) {
	hasBoth := func(m Message) bool { return len(m.ToolCalls) > 0 && m.Content != "" && m.ReasoningContent != "" }
	joined := func(m Message) Message {
		m.Content, m.ReasoningContent = "", m.ReasoningContent+"\n\n"+m.Content
		return m
	}
	takes := func(turn Message) bool {
		_, err := b.render([]Message{{Role: "user", Content: "Go."}, turn})
		return !errors.Is(err, scheduler.ErrInvalidRequest)
	}
	first := slices.IndexFunc(messages, hasBoth)
	if first < 0 || takes(messages[first]) || !takes(joined(messages[first])) {
		return
	}
	for i, message := range messages {
		if hasBoth(message) {
			messages[i] = joined(message)
		}
	}
}

// renderOpen returns the rendered messages up to the end of the text that is to be continued.
func (b boundTemplate) renderOpen(conversation Conversation) (string, error) {
	messages := slices.Clone(conversation.Messages)
	field, text := messages[len(messages)-1].openText(conversation.ContinueReasoning)
	if text == nil {
		return "", fmt.Errorf("%w: the last message has no text in %s to continue", scheduler.ErrInvalidRequest, field)
	}
	given := strings.TrimFunc(*text, jinja.IsSpace)
	*text += openEnd + " "
	prompt, err := b.render(messages)
	if err != nil {
		return "", err
	}
	end := strings.LastIndex(prompt, openEnd)
	if end < 0 || !strings.Contains(prompt[:end], given) {
		return "", fmt.Errorf("%w: the chat template drops or changes the last message's %s, so it cannot be continued", scheduler.ErrInvalidRequest, field)
	}
	if strings.HasPrefix(prompt[end:], openEnd+" ") {
		return prompt[:end], nil
	}
	return strings.TrimRightFunc(prompt[:end], jinja.IsSpace), nil
}

// openText returns the field that is to be continued, and its text. Changing that changes only m.
func (m *Message) openText(isReasoning bool) (field string, text *string) {
	if isReasoning {
		return "ReasoningContent", &m.ReasoningContent
	}
	if len(m.Parts) == 0 {
		return "Content", &m.Content
	}
	m.Parts = slices.Clone(m.Parts)
	for i, part := range m.Parts {
		if part.Image == nil {
			text = &m.Parts[i].Text
		}
	}
	return "Parts", text
}
