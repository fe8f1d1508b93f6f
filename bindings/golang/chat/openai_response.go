package chat

import (
	"crypto/rand"
	"time"
)

// An OpenAIResponse gives the reply to one [OpenAIRequest] the shapes of OpenAI's API, as values for
// encoding/json. It remembers which chunks it has made, so it belongs to one goroutine.
type OpenAIResponse struct {
	client       *Client
	id, model    string
	created      int64
	includeUsage bool
	// calls counts the tool calls sent for each sample, and holds only the samples that have begun.
	calls map[int]int
}

// NewOpenAIResponse begins the response to request, under a new id.
func (c *Client) NewOpenAIResponse(request *OpenAIRequest) *OpenAIResponse {
	return &OpenAIResponse{
		client: c, id: "chatcmpl-" + rand.Text(), model: request.Model, created: time.Now().Unix(),
		includeUsage: request.IncludeUsage, calls: map[int]int{},
	}
}

// Whole returns the "chat.completion" for a result.
func (r *OpenAIResponse) Whole(result *Result) map[string]any {
	var choices []any
	for _, sample := range result.Completions {
		message := sample.Message()
		if message.Content == "" && len(message.ToolCalls) > 0 {
			message.Parts = []Part{} // OpenAI's content is then null.
		}
		choices = append(choices, map[string]any{
			"index": sample.Index, "message": message,
			"logprobs": r.client.OpenAILogprobs(sample.Logprobs), "finish_reason": sample.OpenAIFinishReason(),
		})
	}
	whole := r.envelope("chat.completion", choices)
	whole["usage"] = result.Usage.OpenAI()
	return whole
}

// Chunks returns each "chat.completion.chunk" for the next event of [Client.StreamReply]. A sample
// begins with one for its role, and the stream ends with one for the usage if the request asked for it.
func (r *OpenAIResponse) Chunks(event Event) (chunks []map[string]any) {
	const kind = "chat.completion.chunk"
	// The role has a chunk of its own, because OpenAI's Python client counts the logprobs of a later
	// sample's first chunk twice.
	if _, hasBegun := r.calls[event.Index]; !hasBegun {
		role := map[string]any{"role": "assistant", "content": ""}
		chunks = append(chunks, r.envelope(kind, []any{map[string]any{"index": event.Index, "delta": role, "finish_reason": nil}}))
	}
	choice := map[string]any{
		"index": event.Index, "delta": r.delta(event),
		"logprobs": r.client.OpenAILogprobs(event.Logprobs), "finish_reason": nil,
	}
	if event.Completion != nil {
		choice["finish_reason"] = event.Completion.OpenAIFinishReason()
	}
	chunks = append(chunks, r.envelope(kind, []any{choice}))
	if event.Result != nil && r.includeUsage {
		last := r.envelope(kind, []any{})
		last["usage"] = event.Result.Usage.OpenAI()
		chunks = append(chunks, last)
	}
	return chunks
}

func (r *OpenAIResponse) envelope(kind string, choices []any) map[string]any {
	return map[string]any{"id": r.id, "object": kind, "created": r.created, "model": r.model, "choices": choices}
}

func (r *OpenAIResponse) delta(event Event) map[string]any {
	delta, sent := map[string]any{}, r.calls[event.Index]
	if event.Text != "" {
		delta["content"] = event.Text
	}
	if event.Reasoning != "" {
		delta["reasoning_content"] = event.Reasoning
	}
	type numberedCall struct {
		Index int `json:"index"`
		ToolCall
	}
	var calls []numberedCall
	for i, call := range event.ToolCalls {
		calls = append(calls, numberedCall{sent + i, call})
	}
	if calls != nil {
		delta["tool_calls"] = calls
	}
	r.calls[event.Index] = sent + len(calls)
	return delta
}
