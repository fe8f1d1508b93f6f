package scheduler

import (
	"cmp"
	"fmt"
	"math"
	"unicode/utf8"
)

// UntilContextFull, as [Request.MaxNewTokens], sets no limit but the server's context length.
const UntilContextFull = -1

const (
	defaultMaxNewTokens = 128
	// Far beyond any server, yet it keeps a mistyped N from exhausting this process's memory.
	maxSamples = 1 << 16
)

// Ptr returns a pointer to value, for the fields of [Request] in which zero differs from unset.
func Ptr[T any](value T) *T { return &value }

// A Request is a prompt and how to continue it. Only InputIDs is required: the zero value of every
// other field means its default. The client never changes a Request.
type Request struct {
	// InputIDs is the prompt, special tokens included.
	InputIDs []uint32
	// RequestID names the request on the server. The default is a random id.
	RequestID string

	// N is how many samples to draw. The default is 1.
	N int
	// MaxNewTokens limits each sample. Nil means 128, and 0 only reads the prompt. See also
	// [UntilContextFull].
	MaxNewTokens *int
	// MinNewTokens is how many tokens must exist before EOS or one of StopTokenIDs can be drawn.
	MinNewTokens int

	// Temperature divides the logits. Nil means 1, and 0 is greedy.
	Temperature *float64
	// TopP keeps the likeliest tokens up to this total probability. The default, 1, keeps all.
	TopP float64
	// TopK keeps this many of the likeliest tokens. The default, or -1, keeps all.
	TopK int
	// MinP drops tokens less likely than this fraction of the likeliest.
	MinP float64
	// FrequencyPenalty is subtracted from a logit once for each time its token was generated.
	FrequencyPenalty float64
	// PresencePenalty is subtracted from the logit of each token generated so far.
	PresencePenalty float64
	// RepetitionPenalty scales down the logit of each token generated so far. The default, 1, is off.
	RepetitionPenalty float64
	// LogitBias is added to the logits of these token ids.
	LogitBias map[uint32]float64
	// Seed, from 0 to 2^31 - 1, makes each sample repeatable. If the server cannot honour it, the
	// call fails with an [UnsupportedError].
	Seed *int

	// Stop ends a sample once its text holds one of these. The server needs a tokenizer for it.
	Stop []string
	// StopTokenIDs end a sample as EOS does.
	StopTokenIDs []uint32
	// IgnoreEOS goes on past EOS and StopTokenIDs.
	IgnoreEOS bool

	// Logprobs asks for each chosen token's logprob. The next three fields imply it.
	Logprobs bool
	// TopLogprobs also asks for this many of the likeliest tokens at each position.
	TopLogprobs int
	// TokenIDsLogprob also asks for these tokens' logprobs at each output position.
	TokenIDsLogprob []uint32
	// PromptLogprobs also scores the prompt.
	PromptLogprobs bool

	// StreamInterval is the number of tokens per streamed message. By default the server chooses.
	StreamInterval int
	// CustomParams holds values for the server's own extensions: anything that encoding/json takes.
	CustomParams map[string]any
}

func (r *Request) samples() int { return cmp.Or(r.N, 1) }

func (r *Request) maxNewTokens() int { return valueOr(r.MaxNewTokens, defaultMaxNewTokens) }

func (r *Request) temperature() float64 { return valueOr(r.Temperature, 1) }

func (r *Request) wantsLogprobs() bool {
	return r.Logprobs || r.TopLogprobs > 0 || len(r.TokenIDsLogprob) > 0 || r.PromptLogprobs
}

// validate checks the ranges that SGLang defines, because its gRPC servers do not.
func (r *Request) validate() error {
	if len(r.InputIDs) == 0 {
		return fmt.Errorf("%w: InputIDs is empty", ErrInvalidRequest)
	}
	if _, both := r.CustomParams[seedKey]; both && r.Seed != nil {
		return fmt.Errorf("%w: Seed and CustomParams[%q] are both set", ErrInvalidRequest, seedKey)
	}
	for i, stop := range r.Stop {
		if stop == "" || !utf8.ValidString(stop) {
			return fmt.Errorf("%w: Stop[%d] is empty or not UTF-8", ErrInvalidRequest, i)
		}
	}
	for id, bias := range r.LogitBias {
		if math.IsNaN(bias) {
			return fmt.Errorf("%w: LogitBias[%d] is NaN", ErrInvalidRequest, id)
		}
	}
	longest := r.maxNewTokens()
	if longest == UntilContextFull {
		longest = math.MaxInt32
	}
	return cmp.Or(
		inRange("N", r.N, 0, maxSamples),
		inRange("MaxNewTokens", longest, 0, math.MaxInt32),
		inRange("MinNewTokens", r.MinNewTokens, 0, longest),
		inRange("Temperature", r.temperature(), 0, math.MaxFloat32),
		inRange("TopP", r.TopP, 0, 1),
		inRange("TopK", r.TopK, -1, math.MaxInt32),
		inRange("MinP", r.MinP, 0, 1),
		inRange("FrequencyPenalty", r.FrequencyPenalty, -2, 2),
		inRange("PresencePenalty", r.PresencePenalty, -2, 2),
		inRange("RepetitionPenalty", r.RepetitionPenalty, 0, 2),
		inRange("Seed", valueOr(r.Seed, 0), 0, math.MaxInt32),
		inRange("TopLogprobs", r.TopLogprobs, 0, math.MaxInt32),
		inRange("StreamInterval", r.StreamInterval, 0, math.MaxInt32),
	)
}

func inRange[T int | float64](field string, value, low, high T) error {
	// Phrased so that NaN fails too.
	if low <= value && value <= high {
		return nil
	}
	return fmt.Errorf("%w: %s must be from %v to %v, got %v", ErrInvalidRequest, field, low, high, value)
}

func valueOr[T any](pointer *T, fallback T) T {
	if pointer == nil {
		return fallback
	}
	return *pointer
}
