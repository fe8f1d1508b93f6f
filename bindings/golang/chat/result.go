package chat

import (
	"example.com/sglang-scheduler/bindings/golang/chat/internal/replies"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// A Result is everything that a request produced, with each sample parsed.
type Result struct {
	// RequestID is the request's id on the server: the caller's own, or a random one.
	RequestID string
	// Completions holds one entry per sample, in index order.
	Completions []Completion
	// PromptLogprobs holds one entry per prompt token, or none if they were not asked for.
	PromptLogprobs []scheduler.PromptLogprob
	// Usage counts the tokens of the prompt and of all samples.
	Usage scheduler.Usage
	// WeightVersions holds the versions of the weights that made the samples, in order, or none if the
	// server did not say.
	WeightVersions []string
}

// A Completion is one whole sample. Its TokenIDs and Logprobs cover all its parts, and their markers.
type Completion struct {
	scheduler.Completion
	// Text is what is neither reasoning nor a call. A call that is malformed or cut short stays here.
	Text string
	// Reasoning is what the model thought before it answered, without the markers around it.
	Reasoning string
	// ToolCalls keep the order of their arguments and the digits of their numbers.
	ToolCalls []ToolCall
}

// Message returns the sample as the assistant's turn in the next conversation.
func (c Completion) Message() Message {
	return Message{Role: "assistant", Content: c.Text, ReasoningContent: c.Reasoning, ToolCalls: c.ToolCalls}
}

// An Event is the next piece of one sample in a stream. Joined in order, a sample's events give its
// [Completion].
//
// Events may be kept, but share memory with the Result: copy before changing one.
type Event struct {
	// Index says which of the request's samples this belongs to, from 0.
	Index int
	// Text and Reasoning are the new parts of the answer and of the model's thinking. They lag behind
	// TokenIDs while the sample ends in what could begin a marker, such as "<think>".
	Text, Reasoning string
	// ToolCalls holds the calls that have just ended, each of them whole.
	ToolCalls []ToolCall
	// TokenIDs holds the new tokens only, markers included.
	TokenIDs []uint32
	// Logprobs holds one entry per new token, or none if they were not asked for.
	Logprobs []scheduler.TokenLogprob
	// Usage counts the whole request so far.
	Usage scheduler.Usage
	// Completion is set in a sample's last event.
	Completion *Completion
	// Result is set in the stream's last event, to what [Client.Reply] would have returned.
	Result *Result
}

func toolCalls(calls []replies.Call) (converted []ToolCall) {
	for _, call := range calls {
		converted = append(converted, ToolCall{ID: call.ID, Type: "function", Function: FunctionCall{call.Name, call.Arguments}})
	}
	return converted
}
