package scheduler

// A Result is everything that a request produced.
type Result struct {
	RequestID string
	// Completions holds one entry per sample, in index order.
	Completions []Completion
	// PromptLogprobs holds one entry per prompt token from [Request.PromptLogprobsFrom] on, or none
	// if they were not asked for.
	PromptLogprobs []PromptLogprob
	Usage          Usage
	// WeightVersions holds the versions of the weights that made it, in order, or none if the server
	// did not say.
	WeightVersions []string
}

// A Completion is one whole sample.
type Completion struct {
	Index int
	// TokenIDs holds every generated token, including the one that stopped the sample.
	TokenIDs []uint32
	// Text is the server's decoding, if the prompt was [Request.Text]. It leaves out special tokens,
	// and the string or token that stopped the sample.
	Text string
	// Logprobs holds one entry per token, or none if they were not asked for.
	Logprobs []TokenLogprob
	// FinishReason is usually "stop", "length" or "abort". It is empty for the unfinished samples in
	// an error's Partial.
	FinishReason string
	// MatchedTokenID is the token that ended the sample, if one did.
	MatchedTokenID *uint32
	// MatchedStop is the stop string that ended the sample, if the server named one.
	MatchedStop string
	// NextTokenLogprobs holds, when MaxNewTokens is 0, the tokens of [Request.TokenIDsLogprob] right
	// after the prompt.
	NextTokenLogprobs []Candidate
	// ReasoningTokens counts the thinking block's tokens, with [Request.RequireReasoning].
	ReasoningTokens int
	// HiddenStates holds, if asked for, the last layer's vector for each position that the model
	// ran: the prompt, and every generated token but the last.
	HiddenStates [][]float32
}

// An Event is what one sample gained. A sample's events add up to its [Completion].
//
// Events may be kept, but share memory with the [Result]: copy before changing one.
type Event struct {
	Index int
	// TokenIDs holds the new tokens only. It can be empty in a sample's last event.
	TokenIDs []uint32
	// Text is what [Completion.Text] gained. It may lag behind TokenIDs.
	Text string
	// Logprobs holds one entry per new token, or none if they were not asked for.
	Logprobs []TokenLogprob
	// Usage counts the whole request so far.
	Usage Usage
	// Completion is set in a sample's last event.
	Completion *Completion
	// Result is set in the stream's last event, to what [Client.Generate] would have returned.
	Result *Result
}

// Usage holds a request's token counts. The prompt counts once, however many samples share it.
type Usage struct {
	PromptTokens     int
	CachedTokens     int
	CompletionTokens int
}

// A TokenLogprob is a generated token and its natural-log probability, which may be -Inf.
type TokenLogprob struct {
	TokenID uint32
	Logprob float64
	// Top holds the [Request.TopLogprobs] likeliest tokens at this position, best first.
	Top []Candidate
	// Requested holds the tokens of [Request.TokenIDsLogprob] at this position.
	Requested []Candidate
}

// A PromptLogprob is a prompt token and its natural-log probability given the tokens before it.
type PromptLogprob struct {
	TokenID uint32
	// Logprob is nil for the first token: nothing precedes it.
	Logprob *float64
	// Top holds the [Request.TopLogprobs] likeliest tokens at this position, best first.
	Top []Candidate
}

// A Candidate is a token that could stand at some position, and its logprob there.
type Candidate struct {
	TokenID uint32
	Logprob float64
}
