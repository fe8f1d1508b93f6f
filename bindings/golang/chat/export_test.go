package chat

import (
	"example.com/sglang-scheduler/bindings/golang/chat/internal/replies"
	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

// NewModel returns what a client with this tokenizer would learn of its replies, or nil if there
// could be no such client.
func NewModel(t *tokenizer.Tokenizer) *replies.Model {
	template, err := NewTemplate(t)
	if err != nil {
		return nil
	}
	return newFormats(t, template).plain
}
