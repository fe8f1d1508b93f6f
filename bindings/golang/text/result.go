package text

import "example.com/sglang-scheduler/bindings/golang/scheduler"

// A Result is everything that a request produced.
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

// A Completion is one whole sample.
type Completion struct {
	scheduler.Completion
	// Text leaves out the string or token that stopped the sample. TokenIDs does not.
	Text string
}

// An Event is the next piece of one sample in a stream. A sample's events add up to its [Completion].
//
// Events may be kept, but share memory with the [Result]: copy before changing one.
type Event struct {
	// Index says which of the request's samples this belongs to, from 0.
	Index int
	// Text is valid UTF-8. It lags behind TokenIDs, and may be empty, while the sample ends in part of
	// a character or in what could begin a stop string.
	Text     string
	TokenIDs []uint32
	// Logprobs holds one entry per new token, or none if they were not asked for.
	Logprobs []scheduler.TokenLogprob
	// Usage counts the whole request so far.
	Usage scheduler.Usage
	// Completion is set in a sample's last event.
	Completion *Completion
	// Result is set in the stream's last event, to what [Client.Generate] would have returned.
	Result *Result
}
