package chat

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/jinja"
	"example.com/sglang-scheduler/bindings/golang/chat/internal/jsonvalue"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// A Conversation is what a chat template turns into a prompt.
type Conversation struct {
	// Messages holds the turns so far, oldest first.
	Messages []Message `json:"messages"`
	// Tools are OpenAI-shaped definitions, as JSON because the order of their keys shows in the prompt.
	Tools []json.RawMessage `json:"tools,omitempty"`
	// Variables are further values for the template, such as "enable_thinking": anything that
	// encoding/json takes. Here "add_generation_prompt" can be turned off.
	Variables map[string]any `json:"variables,omitempty"`
	// ContinueFinalMessage ends the prompt after the last message's text, so that the model goes on
	// from there and starts no new turn.
	ContinueFinalMessage bool `json:"continue_final_message,omitempty"`
	// ContinueReasoning does the same for the last message's ReasoningContent.
	ContinueReasoning bool `json:"continue_reasoning,omitempty"`
}

func (c Conversation) continues() bool { return c.ContinueFinalMessage || c.ContinueReasoning }

// images returns those of all messages, in order.
func (c Conversation) images() (images []scheduler.Image) {
	for _, message := range c.Messages {
		for _, part := range message.Parts {
			if part.Image != nil {
				images = append(images, *part.Image)
			}
		}
	}
	return images
}

func (c Conversation) check() error {
	if len(c.Messages) == 0 {
		return errors.New("there are no messages")
	}
	if c.ContinueFinalMessage && c.ContinueReasoning {
		return errors.New("both ContinueFinalMessage and ContinueReasoning are set")
	}
	if c.continues() && c.Variables["add_generation_prompt"] == true {
		return errors.New("a message cannot be continued with add_generation_prompt")
	}
	for i, message := range c.Messages {
		if err := message.check(); err != nil {
			return fmt.Errorf("in Messages[%d]: %w", i, err)
		}
	}
	return nil
}

func (m Message) check() error {
	if m.Role == "" {
		return errors.New("it has no role")
	}
	if m.Content != "" && len(m.Parts) > 0 {
		return errContentAndParts
	}
	if i := slices.IndexFunc(m.Parts, func(part Part) bool { return part.Text != "" && part.Image != nil }); i >= 0 {
		return fmt.Errorf("in Parts[%d]: %w", i, errTextAndImage)
	}
	return nil
}

// variables returns what the template sees besides the messages, and the tools' names.
func (c Conversation) variables() (variables map[string]any, toolNames []string, err error) {
	variables = map[string]any{"add_generation_prompt": !c.continues(), "documents": nil}
	for name, variable := range c.Variables {
		if variables[name], err = toValue(variable); err != nil {
			return nil, nil, fmt.Errorf("in Variables[%q]: %w", name, err)
		}
	}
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
	if variables["tools"] = nil; len(c.Tools) > 0 {
		if variables["tools"], err = toValue(c.Tools); err != nil {
			return nil, nil, fmt.Errorf("in Tools: %w", err)
		}
	}
	return variables, toolNames, nil
}

func toValue(value any) (any, error) {
	data, err := json.Marshal(value)
	if err == nil {
		value, err = jsonvalue.Parse(string(data))
	}
	if err != nil {
		return nil, err
	}
	return jinja.FromJSON(value)
}

// messagesValue returns what the template sees of the messages.
func messagesValue(messages []Message, form callForm) (_ any, err error) {
	objects := make([]any, len(messages))
	for i, message := range messages {
		if objects[i], err = message.object(form); err != nil {
			return nil, fmt.Errorf("in Messages[%d]: %w", i, err)
		}
	}
	return jinja.FromJSON(objects)
}

func (m Message) object(form callForm) (*jsonvalue.Object, error) {
	message := new(jsonvalue.Object)
	setIfGiven(message, "thinking", m.ReasoningContent) // transformers adds this copy, for gpt-oss.
	message.Set("role", m.Role)
	if message.Set("content", m.Content); len(m.Parts) > 0 {
		message.Set("content", partObjects(m.Parts))
	} else if form.nullContent && m.Content == "" && len(m.ToolCalls) > 0 {
		message.Set("content", nil)
	}
	setIfGiven(message, "reasoning_content", m.ReasoningContent)
	setIfGiven(message, "name", m.Name)
	setIfGiven(message, "tool_call_id", m.ToolCallID)
	var calls []any
	for i, call := range m.ToolCalls {
		// Most templates would quote the arguments a second time, if they were left as text.
		arguments, err := jsonvalue.Parse(cmp.Or(call.Function.Arguments, "{}"))
		if err == nil && form.argumentsAsText {
			arguments, err = jinja.ToJSON(arguments)
		}
		if err != nil {
			return nil, fmt.Errorf("the arguments of ToolCalls[%d] are not JSON: %w", i, err)
		}
		entry, function := new(jsonvalue.Object), new(jsonvalue.Object)
		function.Set("name", call.Function.Name)
		function.Set("arguments", arguments)
		setIfGiven(entry, "id", call.ID)
		entry.Set("type", cmp.Or(call.Type, "function"))
		entry.Set("function", function)
		calls = append(calls, entry)
	}
	if len(calls) > 0 {
		message.Set("tool_calls", calls)
	}
	return message, nil
}

// partObjects puts a bare part where each image was.
func partObjects(parts []Part) (objects []any) {
	for _, part := range parts {
		object := new(jsonvalue.Object)
		if object.Set("type", "image"); part.Image == nil {
			object.Set("type", "text")
			object.Set("text", part.Text)
		}
		objects = append(objects, object)
	}
	return objects
}

// setIfGiven leaves out an empty value, which would pass a template's test for the key.
func setIfGiven(object *jsonvalue.Object, key, value string) {
	if value != "" {
		object.Set(key, value)
	}
}
