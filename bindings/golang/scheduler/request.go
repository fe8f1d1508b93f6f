package scheduler

import (
	"cmp"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

// UntilContextFull, as [Request.MaxNewTokens], sets no limit but the server's context length.
const UntilContextFull = -1

const (
	defaultMaxNewTokens = 128
	// No server takes this many samples. The bound keeps a mistyped N from exhausting our own memory.
	maxSamples = 1 << 16
)

// Ptr returns a pointer to value, for the fields of [Request] in which zero differs from unset.
func Ptr[T any](value T) *T { return &value }

// A Request is a prompt and how to continue it. Only the prompt is required: the zero value of every
// other field means its default. The client never changes a Request.
type Request struct {
	// InputIDs is the prompt, special tokens included.
	InputIDs []uint32
	// Text is a prompt in place of InputIDs, for a server that tokenizes: [SGLangAPIV1] or
	// [VLLMNative]. The events and completions then have text too. Package text works with any server.
	Text string
	// RequestID names the request on the server. The default is a random id.
	RequestID string

	// Images holds one image for each image token of InputIDs. If the server cannot read them, the
	// call fails with an [UnsupportedError].
	Images []Image
	// InputEmbeds holds a vector for each token of InputIDs, in place of its embedding, or one row
	// that joins those vectors.
	InputEmbeds [][]float32
	// LoRAID names a loaded adapter. The default is the base model.
	LoRAID string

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
	// RepetitionPenalty scales down the logit of each token generated so far, and on vLLM of the
	// prompt's too. The default, 1, is off.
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

	// Regex is a pattern that the whole output matches. At most one of these four constraints may be set.
	Regex string
	// JSONSchema is the text of a JSON Schema that the output satisfies.
	JSONSchema string
	// EBNF is a GBNF grammar whose start rule is root.
	EBNF string
	// StructuralTag is JSON text that lists triggers and the tags that must follow them.
	StructuralTag string
	// RequireReasoning says that the output opens inside a thinking block. The server counts its
	// tokens, and starts any constraint after it.
	RequireReasoning bool
	// LogitProcessor names a processor that the server's operator registered. It gets CustomParams.
	LogitProcessor string

	// Logprobs asks for each chosen token's logprob. The next four fields imply it.
	Logprobs bool
	// TopLogprobs also asks for this many of the likeliest tokens at each position.
	TopLogprobs int
	// TokenIDsLogprob also asks for these tokens' logprobs at each output position.
	TokenIDsLogprob []uint32
	// PromptLogprobs also scores the prompt.
	PromptLogprobs bool
	// PromptLogprobsFrom scores the prompt from this position only, so that the part before it can
	// come from the cache.
	PromptLogprobsFrom int
	// HiddenStates fills [Completion.HiddenStates].
	HiddenStates bool
	// RoutedExperts fills [Completion.RoutedExperts].
	RoutedExperts bool
	// RoutedExpertsFrom returns them from this position of the prompt on, and -1 from its last.
	RoutedExpertsFrom int

	// Priority lets a request run before those with a lower one. If it is not 0 and the server cannot
	// honour it, the call fails with an [UnsupportedError].
	Priority int
	// CacheSalt shares cached prefixes only with requests of the same salt. If the server cannot honour
	// it, the call fails with an [UnsupportedError].
	CacheSalt string

	// StreamInterval is the number of tokens per streamed message. By default the server chooses.
	StreamInterval int
	// CustomParams holds values for the server's own extensions: anything that encoding/json takes.
	CustomParams map[string]any
	// Extra sets the fields that gateways use: MmInputs (for preprocessed tensors),
	// DisaggregatedParams, DataParallelRank, LogMetrics and Timestamp. Any other is refused.
	Extra *sglangpb.GenerateRequest
}

// An Image is either a file's bytes or a URL.
type Image struct {
	// Data holds the bytes of an image file, such as a PNG or a JPEG.
	Data []byte
	// URL is a data URL, or an http(s) one if the server's operator allows those.
	URL string
}

func (r *Request) samples() int { return cmp.Or(r.N, 1) }

func (r *Request) maxNewTokens() int { return valueOr(r.MaxNewTokens, defaultMaxNewTokens) }

func (r *Request) temperature() float64 { return valueOr(r.Temperature, 1) }

func (r *Request) isConstrained() bool {
	return cmp.Or(r.Regex, r.JSONSchema, r.EBNF, r.StructuralTag) != ""
}

func (r *Request) wantsLogprobs() bool {
	return r.Logprobs || r.TopLogprobs > 0 || len(r.TokenIDsLogprob) > 0 || r.scoresPrompt()
}

func (r *Request) scoresPrompt() bool { return r.PromptLogprobs || r.PromptLogprobsFrom > 0 }

// logprobStart is one position early, because servers give the first position no value.
func (r *Request) logprobStart() int { return max(r.PromptLogprobsFrom-1, 0) }

func valueOr[T any](pointer *T, fallback T) T {
	if pointer == nil {
		return fallback
	}
	return *pointer
}

func (r *Request) wantsExperts() bool { return r.RoutedExperts || r.RoutedExpertsFrom != 0 }
