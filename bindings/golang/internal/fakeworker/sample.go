package fakeworker

import (
	"bytes"
	"slices"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/partial"
)

// A sample is one whole output, decided before any of it is sent. It belongs to its call's
// goroutine, and keeps track of how much has been sent.
type sample struct {
	request *sglangpb.GenerateRequest
	index   uint32
	ids     []uint32
	reason  string
	// logprobs is empty unless the rule sets them.
	logprobs []float64
	// matched is the stop string that ended the sample, if one did.
	matched string
	// byToken is true if the sample's last token ended it.
	byToken bool

	// sent counts the tokens that have been sent.
	sent int
	// chunks counts the chunks whose size has been decided.
	chunks int
	// begun is true once a chunk has been sent.
	begun bool
	// complete is true once the sample's complete has been sent.
	complete bool
}

func sampleCount(request *sglangpb.GenerateRequest) int {
	return int(max(1, request.GetSamplingParams().GetN()))
}

func newSamples(request *sglangpb.GenerateRequest, rule *adminpb.Rule) (samples []*sample) {
	outputs := dictatedOutputs(rule, request)
	for i := range sampleCount(request) {
		s := newSample(request, uint32(i), entryFor(i, outputs))
		s.logprobs = entryFor(i, rule.Logprobs).GetValues()
		samples = append(samples, s)
	}
	return samples
}

// entryFor returns a sample's entry of a list that repeats, or zero if the list is empty.
func entryFor[T any](index int, list []T) (entry T) {
	if len(list) > 0 {
		entry = list[index%len(list)]
	}
	return entry
}

func newSample(request *sglangpb.GenerateRequest, index uint32, dictated []uint32) *sample {
	s := &sample{request: request, index: index, reason: "length"}
	params := request.GetSamplingParams()
	limit := contextLength - len(request.Tokenized.InputIds)
	if params != nil && params.MaxNewTokens != nil {
		limit = int(min(uint32(limit), *params.MaxNewTokens))
	}
	var text []byte
	prompt := request.Tokenized.InputIds
	for _, id := range prompt[max(0, len(prompt)-partial.MaxBytes):] {
		text = appendToken(text, id)
	}
	text = []byte(partial.Character(string(text))) // A stop string may begin with this character.
	for at := 0; at < limit && s.reason == "length"; at++ {
		id := 'a' + (index+uint32(at))%26
		if dictated != nil {
			id = dictated[at]
		}
		s.ids, text = append(s.ids, id), appendToken(text, id)
		s.matched = firstStop(text, len(appendToken(nil, id)), params.GetStop())
		isStopToken := id == eosID || slices.Contains(params.GetStopTokenIds(), id)
		mayStop := !params.GetIgnoreEos() && (dictated != nil || uint32(at) >= params.GetMinNewTokens())
		s.byToken = isStopToken && mayStop
		if s.matched != "" || s.byToken || at+1 == len(dictated) && at+1 < limit {
			s.reason = "stop"
		}
	}
	return s
}

// firstStop returns the earliest of stops that ends in the last fresh bytes of text.
func firstStop(text []byte, fresh int, stops []string) (first string) {
	earliest := len(text)
	for _, stop := range stops {
		from := max(0, len(text)-fresh-len(stop)+1)
		if at := bytes.Index(text[from:], []byte(stop)); at >= 0 && from+at < earliest {
			first, earliest = stop, from+at
		}
	}
	return first
}

// nextSize begins a chunk. It follows the rule's sizes if it has any, or else the request's interval.
func (s *sample) nextSize(sizes []uint32) int {
	size := uint32(1)
	switch {
	case s.chunks < len(sizes):
		size = sizes[s.chunks]
	case len(sizes) == 0 && s.chunks > 0:
		size = uint32(max(1, s.request.GetSamplingParams().GetStreamInterval()))
	}
	s.chunks++
	return int(min(size, uint32(len(s.ids)-s.sent)))
}

func (s *sample) takeChunk(size int) *sglangpb.GenerateResponse {
	ids := s.ids[s.sent : s.sent+size]
	chunk := &sglangpb.GenerateStreamChunk{
		Index: s.index, TokenIds: ids, OutputLogprobs: s.outputLogprobs(s.sent, s.sent+size),
		PromptTokens: uint32(len(s.request.Tokenized.InputIds)), CompletionTokens: uint32(s.sent + size),
	}
	if !s.begun {
		chunk.InputLogprobs = inputLogprobs(s.request)
	}
	s.sent, s.begun = s.sent+size, true
	return &sglangpb.GenerateResponse{Response: &sglangpb.GenerateResponse_Chunk{Chunk: chunk}}
}

func (s *sample) takeComplete() *sglangpb.GenerateResponse {
	complete := &sglangpb.GenerateComplete{
		Index: s.index, OutputIds: s.ids, OutputLogprobs: s.outputLogprobs(0, len(s.ids)), FinishReason: s.reason,
		PromptTokens: uint32(len(s.request.Tokenized.InputIds)), CompletionTokens: uint32(len(s.ids)),
	}
	if !s.begun {
		complete.InputLogprobs = inputLogprobs(s.request)
	}
	switch asked := s.request.TokenIdsLogprob; {
	case s.reason == "stop" && s.matched != "":
		complete.MatchedStop = &sglangpb.GenerateComplete_MatchedStopStr{MatchedStopStr: s.matched}
	case s.reason == "stop" && s.byToken:
		complete.MatchedStop = &sglangpb.GenerateComplete_MatchedTokenId{MatchedTokenId: s.ids[len(s.ids)-1]}
	case s.reason == "length" && len(s.ids) == 0 && s.request.ReturnLogprob && len(asked) > 0:
		complete.OutputLogprobs.TokenIdsLogprobs = []*sglangpb.TopLogProbs{unscripted('a').row(asked)}
	}
	s.sent, s.complete = len(s.ids), true
	return &sglangpb.GenerateResponse{Response: &sglangpb.GenerateResponse_Complete{Complete: complete}}
}
