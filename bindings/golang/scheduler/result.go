package scheduler

// A Result is everything that a request produced.
type Result struct {
	// RequestID is the request's id on the server: the caller's own, or a random one.
	RequestID string
	// Completions holds one entry per sample, in index order.
	Completions []Completion
	// PromptLogprobs holds one entry per prompt token from [Request.PromptLogprobsFrom] on, or none
	// if they were not asked for.
	PromptLogprobs []PromptLogprob
	// Usage counts the tokens of the prompt and of all samples.
	Usage Usage
	// WeightVersions holds the versions of the weights that made it, in order, or none if the server
	// did not say.
	WeightVersions []string
}

// A Completion is one whole sample, which is one of the [Request.N] continuations of a prompt.
type Completion struct {
	// Index says which of the request's samples this is, from 0.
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
	// RoutedExperts holds, if asked for, a row for each such position, with each layer's top_k
	// experts in turn. A layer without experts has zeros.
	RoutedExperts [][]int32
}

// An Event is the next piece of one sample in a stream. A sample's events add up to its [Completion].
//
// Events may be kept, but share memory with the [Result]: copy before changing one.
type Event struct {
	// Index says which of the request's samples this belongs to, from 0.
	Index int
	// TokenIDs holds the new tokens only. It can be empty in a sample's last event.
	TokenIDs []uint32
	// Text is the new part of [Completion.Text]. It may lag behind TokenIDs.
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
	// PromptTokens is the length of the prompt.
	PromptTokens int
	// CachedTokens counts the prompt's tokens that came from the prefix cache and were not computed again.
	CachedTokens int
	// CompletionTokens counts the generated tokens of all samples.
	CompletionTokens int
}

// A TokenLogprob is a generated token and its natural-log probability, which may be -Inf.
type TokenLogprob struct {
	// TokenID is the token at this position.
	TokenID uint32
	// Logprob is the natural log of its probability.
	Logprob float64
	// Top holds the [Request.TopLogprobs] likeliest tokens at this position, best first.
	Top []Candidate
	// Requested holds the tokens of [Request.TokenIDsLogprob] at this position.
	Requested []Candidate
}

// A PromptLogprob is a prompt token and its natural-log probability given the tokens before it.
type PromptLogprob struct {
	// TokenID is the prompt's token at this position.
	TokenID uint32
	// Logprob is nil for the first token: nothing precedes it.
	Logprob *float64
	// Top holds the [Request.TopLogprobs] likeliest tokens at this position, best first.
	Top []Candidate
}

// A Candidate is a token that could stand at some position, and its logprob there.
type Candidate struct {
	// TokenID is the token's id in the model's vocabulary.
	TokenID uint32
	// Logprob is the natural log of the token's probability.
	Logprob float64
}
