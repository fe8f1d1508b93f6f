package chat

import (
	"encoding/json"
	"slices"
	"strings"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/jsonvalue"
	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

// Escape returns a copy in which all the text of the messages and the tools has been through
// [tokenizer.Tokenizer.Escape], so that whoever wrote them cannot forge the end of a turn. Variables
// stay as they are.
func (c Conversation) Escape(t *tokenizer.Tokenizer) Conversation {
	c.Messages, c.Tools = slices.Clone(c.Messages), slices.Clone(c.Tools)
	for i := range c.Messages {
		message := &c.Messages[i]
		escapeEach(t, &message.Role, &message.Content, &message.ReasoningContent, &message.Name, &message.ToolCallID)
		message.Parts, message.ToolCalls = escapeParts(t, message.Parts), slices.Clone(message.ToolCalls)
		for j := range message.ToolCalls {
			call := &message.ToolCalls[j]
			escapeEach(t, &call.ID, &call.Type, &call.Function.Name)
			call.Function.Arguments = escapeJSON(t, call.Function.Arguments)
		}
	}
	for i, tool := range c.Tools {
		c.Tools[i] = json.RawMessage(escapeJSON(t, string(tool)))
	}
	return c
}

func escapeEach(t *tokenizer.Tokenizer, texts ...*string) {
	for _, text := range texts {
		*text = t.Escape(*text)
	}
}

// escapeJSON decodes first, because JSON has other spellings of a token, such as \u003c for <. What
// is not JSON stays, for the template to refuse.
func escapeJSON(t *tokenizer.Tokenizer, text string) string {
	value, err := jsonvalue.Parse(text)
	if err != nil {
		return text
	}
	return t.Escape(jsonvalue.Encode(value))
}

// escapeParts joins neighbouring texts if a special token spans them, as a template may trim each
// part and write them with nothing between.
func escapeParts(t *tokenizer.Tokenizer, parts []Part) []Part {
	escaped := parts[:0:0] // Nil and empty differ.
	for len(parts) > 0 {
		end := slices.IndexFunc(parts, func(part Part) bool { return part.Image != nil })
		if end == 0 {
			escaped, parts = append(escaped, parts[0]), parts[1:]
			continue
		} else if end < 0 {
			end = len(parts)
		}
		var whole, trimmed, apart strings.Builder
		start := len(escaped)
		for _, part := range parts[:end] {
			whole.WriteString(part.Text)
			trimmed.WriteString(strings.TrimSpace(part.Text))
			apart.WriteString(t.Escape(strings.TrimSpace(part.Text)))
			escaped = append(escaped, Part{Text: t.Escape(part.Text)})
		}
		if t.Escape(trimmed.String()) != apart.String() {
			escaped = append(escaped[:start], Part{Text: t.Escape(whole.String())})
		}
		parts = parts[end:]
	}
	return escaped
}
