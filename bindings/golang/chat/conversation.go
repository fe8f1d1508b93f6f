package chat

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/ardanlabs/jinja"
)

// A Conversation is what a chat template turns into a prompt.
type Conversation struct {
	Messages []Message `json:"messages"`
	// Tools are OpenAI-shaped definitions, as JSON because the order of their keys shows in the prompt.
	Tools []json.RawMessage `json:"tools,omitempty"`
	// Variables are further values for the template, such as "enable_thinking": anything that
	// encoding/json takes. Here "add_generation_prompt" can be turned off.
	Variables map[string]any `json:"variables,omitempty"`
}

// A Message is one turn, in OpenAI's shape.
type Message struct {
	Role             string     `json:"role"`
	Content          string     `json:"content"`
	ReasoningContent string     `json:"reasoning_content,omitempty"`
	Name             string     `json:"name,omitempty"`
	ToolCallID       string     `json:"tool_call_id,omitempty"`
	ToolCalls        []ToolCall `json:"tool_calls,omitempty"`
}

// A ToolCall is a call that the assistant made earlier.
type ToolCall struct {
	ID string `json:"id,omitempty"`
	// Type is "function" by default.
	Type     string       `json:"type"`
	Function FunctionCall `json:"function"`
}

// A FunctionCall names a tool and its arguments.
type FunctionCall struct {
	Name string `json:"name"`
	// Arguments is JSON text. The template sees its value.
	Arguments string `json:"arguments"`
}

// values returns what the template sees, and the tools' names.
func (c Conversation) values(contentAsParts bool) (values map[string]jinja.Value, toolNames []string, err error) {
	if len(c.Messages) == 0 {
		return nil, nil, errors.New("there are no messages")
	}
	values = map[string]jinja.Value{}
	for name, variable := range c.Variables {
		if values[name], err = toValue(variable); err != nil {
			return nil, nil, fmt.Errorf("in Variables[%q]: %w", name, err)
		}
	}
	messages := make([]jinja.Value, len(c.Messages))
	for i, message := range c.Messages {
		if messages[i], err = message.value(contentAsParts); err != nil {
			return nil, nil, fmt.Errorf("in Messages[%d]: %w", i, err)
		}
	}
	values["messages"], values["tools"] = jinja.NewList(messages), jinja.None()
	for i, tool := range c.Tools {
		var named struct {
			Name     string
			Function struct{ Name string }
		}
		if err := json.Unmarshal(tool, &named); err != nil {
			return nil, nil, fmt.Errorf("in Tools[%d]: %w", i, err)
		}
		toolNames = append(toolNames, cmp.Or(named.Function.Name, named.Name))
	}
	if len(c.Tools) > 0 {
		values["tools"], err = toValue(c.Tools)
	}
	return values, toolNames, err
}

func (m Message) value(contentAsParts bool) (jinja.Value, error) {
	if m.Role == "" {
		return jinja.None(), errors.New("it has no role")
	}
	message, _ := toValue(m) // It holds only strings.
	fields := message.AsDict()
	if contentAsParts {
		part := jinja.NewDict()
		part.AsDict().Set("type", jinja.NewString("text"))
		part.AsDict().Set("text", fields.Data["content"])
		fields.Set("content", jinja.NewList([]jinja.Value{part}))
	}
	for i, call := range m.ToolCalls {
		// Left as text, the arguments would be quoted a second time.
		arguments, err := toValue(json.RawMessage(cmp.Or(call.Function.Arguments, "{}")))
		if err != nil {
			return message, fmt.Errorf("the arguments of ToolCalls[%d] are not JSON: %w", i, err)
		}
		entry := fields.Data["tool_calls"].AsList().Get(i).AsDict()
		entry.Set("type", jinja.NewString(cmp.Or(call.Type, "function")))
		entry.Data["function"].AsDict().Set("arguments", arguments)
	}
	return message, nil
}
