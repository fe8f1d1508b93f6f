package chat

import (
	"encoding/json"
	"fmt"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/text"
)

// OpenAILogprobs returns the Logprobs of an [Event] or a [Completion] in OpenAI's shape, or nil if
// there are none. They cover every token, those of reasoning and of calls too.
func (c *Client) OpenAILogprobs(logprobs []scheduler.TokenLogprob) *text.OpenAILogprobs {
	return text.NewOpenAILogprobs(c.Tokenizer(), logprobs)
}

// OpenAIFinishReason is FinishReason, except that a sample which stopped after calling tools has
// "tool_calls".
func (c Completion) OpenAIFinishReason() string {
	if c.FinishReason == "stop" && len(c.ToolCalls) > 0 {
		return "tool_calls"
	}
	return c.FinishReason
}

// UnmarshalJSON reads OpenAI's "tool_choice": a word, or an object that names a function.
func (c *ToolChoice) UnmarshalJSON(data []byte) error {
	if json.Unmarshal(data, (*string)(c)) == nil {
		return nil
	}
	var named struct {
		Type     string
		Function struct{ Name string }
	}
	if json.Unmarshal(data, &named) != nil || named.Type != "function" || named.Function.Name == "" {
		return fmt.Errorf(`tool_choice must be "auto", "none", "required" or an object that names a function, got %.80s`, data)
	}
	choice := ToolChoice(named.Function.Name)
	if choice == ToolChoiceAuto || choice == ToolChoiceNone || choice == ToolChoiceRequired {
		return fmt.Errorf("tool_choice cannot name a function %q, since that word is a choice of its own", choice)
	}
	*c = choice
	return nil
}

// Strings is a list that JSON may also give as one string, like OpenAI's "stop" and "input".
type Strings []string

// UnmarshalJSON reads a string, a list of strings or null.
func (s *Strings) UnmarshalJSON(data []byte) error {
	if len(data) > 0 && data[0] == '"' {
		*s = Strings{""}
		return json.Unmarshal(data, &(*s)[0])
	}
	return json.Unmarshal(data, (*[]string)(s))
}
