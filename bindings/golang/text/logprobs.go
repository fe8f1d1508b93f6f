package text

import (
	"strings"
	"unicode/utf8"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

// OpenAI writes this for an impossible token, since JSON has no -Inf.
const leastLogprob = -9999

// OpenAILogprobs is what encoding/json writes as the "logprobs" of a choice in OpenAI's chat API.
type OpenAILogprobs struct {
	// Content holds one entry per generated token.
	Content []OpenAILogprob `json:"content"`
}

// An OpenAILogprob is a generated token, and the likeliest tokens at its position, best first.
type OpenAILogprob struct {
	// OpenAIToken is the token that was chosen.
	OpenAIToken
	// TopLogprobs is empty, and not nil, if none were asked for.
	TopLogprobs []OpenAIToken `json:"top_logprobs"`
}

// An OpenAIToken is a token and its natural-log probability.
type OpenAIToken struct {
	// Token is the token's text, with U+FFFD for any part of a character.
	Token string `json:"token"`
	// Logprob is at least -9999, which stands for an impossible token.
	Logprob float64 `json:"logprob"`
	// Bytes holds the token's raw bytes. They are ints because JSON would have []byte in base64.
	Bytes []int `json:"bytes"`
}

// NewOpenAILogprobs spells out the Logprobs of an [Event] or a [Completion] with t, which is usually
// [Client.Tokenizer]. It returns nil if there are none.
func NewOpenAILogprobs(t *tokenizer.Tokenizer, logprobs []scheduler.TokenLogprob) *OpenAILogprobs {
	if len(logprobs) == 0 {
		return nil
	}
	content := make([]OpenAILogprob, len(logprobs))
	for i, chosen := range logprobs {
		content[i] = OpenAILogprob{openAIToken(t, chosen.TokenID, chosen.Logprob), make([]OpenAIToken, len(chosen.Top))}
		for rank, candidate := range chosen.Top {
			content[i].TopLogprobs[rank] = openAIToken(t, candidate.TokenID, candidate.Logprob)
		}
	}
	return &OpenAILogprobs{Content: content}
}

func openAIToken(t *tokenizer.Tokenizer, id uint32, logprob float64) OpenAIToken {
	raw := t.TokenBytes(id)
	token := OpenAIToken{Token: replaceInvalid(raw), Logprob: leastLogprob, Bytes: make([]int, len(raw))}
	if logprob > leastLogprob { // NaN, which JSON lacks too, fails this test.
		token.Logprob = logprob
	}
	for i, value := range raw {
		token.Bytes[i] = int(value)
	}
	return token
}

// replaceInvalid writes one U+FFFD for each broken character, as Python does. strings.ToValidUTF8
// would write one for a whole run of them.
func replaceInvalid(raw []byte) string {
	var text strings.Builder
	for len(raw) > 0 {
		char, size := utf8.DecodeRune(raw)
		for char == utf8.RuneError && size < len(raw) && !utf8.FullRune(raw[:size+1]) {
			size++
		}
		text.WriteRune(char)
		raw = raw[size:]
	}
	return text.String()
}
