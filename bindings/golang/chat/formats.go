package chat

import (
	"cmp"
	"encoding/json"
	"log/slog"
	"sync"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/jinja"
	"example.com/sglang-scheduler/bindings/golang/chat/internal/jsonvalue"
	"example.com/sglang-scheduler/bindings/golang/chat/internal/replies"
	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

// formats is what a client has learnt of its model's replies. It is safe for concurrent use.
type formats struct {
	// A model may have a second chat template, for conversations with tools.
	plain, withTools   *replies.Model
	warnOfUnknownCalls func()
}

func newFormats(t *tokenizer.Tokenizer, template *Template) *formats {
	f := &formats{plain: replies.NewModel(t, template.probe(template.plain))}
	if f.withTools = f.plain; template.withTools != template.plain {
		f.withTools = replies.NewModel(t, template.probe(template.withTools))
	}
	f.warnOfUnknownCalls = sync.OnceFunc(func() {
		slog.Warn("chat: the chat template does not show how this model writes tool calls, so any but " +
			"plain JSON calls will stay in the text. Name the format with chat.WithToolParser")
	})
	return f
}

func (f *formats) model(tools replies.Tools) *replies.Model {
	if len(tools) > 0 {
		return f.withTools
	}
	return f.plain
}

// probe renders by source alone, and lets it leave out the tool.
func (t *Template) probe(source *jinja.Template) replies.Render {
	only := &Template{source, source, t.namedTokens}
	return func(question string, answer *replies.Delta, tool string) (string, error) {
		conversation := Conversation{Messages: []Message{{Role: "user", Content: question}}}
		if answer != nil {
			turn := Completion{Text: answer.Text, Reasoning: answer.Reasoning, ToolCalls: toolCalls(answer.Calls)}
			conversation.Messages = append(conversation.Messages, turn.Message())
			conversation.Variables = map[string]any{"add_generation_prompt": false}
		}
		if tool != "" {
			conversation.Tools = []json.RawMessage{json.RawMessage(tool)}
		}
		return only.render(conversation, false)
	}
}

// toolSchemas takes a conversation that has been rendered, and so is known to be well formed.
func (c Conversation) toolSchemas() replies.Tools {
	schemas := replies.Tools{}
	for _, tool := range c.Tools {
		parsed, _ := jsonvalue.Parse(string(tool))
		definition, _ := parsed.(*jsonvalue.Object)
		function := cmp.Or(jsonvalue.At[*jsonvalue.Object](definition, "function"), definition)
		schemas[jsonvalue.At[string](function, "name")] = jsonvalue.At[*jsonvalue.Object](function, "parameters")
	}
	return schemas
}

// prefill returns the text that a rendered conversation has the model continue, if any.
func (c Conversation) prefill() string {
	if !c.continues() {
		return ""
	}
	last := c.Messages[len(c.Messages)-1]
	if _, text := last.openText(c.ContinueReasoning); text != nil {
		return *text
	}
	return ""
}
