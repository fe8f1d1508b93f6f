package scheduler

import (
	"cmp"
	"context"
	"encoding/json"
	"iter"
	"strings"

	nativepb "example.com/sglang-scheduler/bindings/golang/gen/vllm_native"
	"example.com/sglang-scheduler/bindings/golang/internal/optional"
)

// vllmNativeCodec speaks vllm.Inference and vllm.Control. This file encodes Generate,
// codec_vllm_native_stream.go decodes its replies, and codec_vllm_native_rpcs.go has the other calls.
type vllmNativeCodec struct{ bareCodec }

func (vllmNativeCodec) encodeGenerate(l *link, g *generation) (generateCall, error) {
	r := &g.Request
	if r.TopLogprobs > 0 && len(r.TokenIDsLogprob) > 0 {
		return nil, l.unsupported("TokenIDsLogprob", "it cannot be combined with TopLogprobs")
	}
	if r.JSONSchema != "" && !isJSONObject(r.JSONSchema) {
		return nil, l.unsupported("JSONSchema", "it is no JSON object, and the engine may die of that")
	}
	message := &nativepb.GenerateRequest{
		RequestId:   r.RequestID,
		Prompt:      &nativepb.GenerateRequest_TokenIds{TokenIds: &nativepb.TokenIds{Ids: r.InputIDs}},
		Temperature: Ptr(float32(r.temperature())),
		// Every default is spelt out, or the model's generation config would fill it in.
		Sampling: &nativepb.RandomSampling{
			TopK: Ptr(uint32(max(r.TopK, 0))), TopP: Ptr(float32(cmp.Or(r.TopP, 1))), MinP: Ptr(float32(r.MinP)),
		},
		Decoding:       nativeDecoding(r),
		Stopping:       nativeStopping(r),
		Response:       nativeResponseOptions(r),
		Media:          mapped(r.Images, nativeImage),
		LoraName:       r.LoRAID,
		StreamInterval: optional.UnlessZero(uint32(r.StreamInterval)),
	}
	if r.Text != "" {
		message.Prompt = &nativepb.GenerateRequest_Text{Text: r.Text}
	}
	if r.Seed != nil {
		message.Sampling.Seed = Ptr(int64(*r.Seed))
	}
	if r.CacheSalt != "" {
		message.Kv = &nativepb.KVCacheParameters{CacheSalt: r.CacheSalt}
	}
	method := "Generate"
	if g.streamed {
		method = "GenerateStream"
	}
	return func(ctx context.Context, l *link) iter.Seq2[update, error] {
		return decodedStream(ctx, l, method, message, nativeReader{l, g}.decode)
	}, nil
}

func isJSONObject(text string) bool {
	return strings.HasPrefix(strings.TrimSpace(text), "{") && json.Valid([]byte(text))
}

func nativeImage(image Image) *nativepb.MediaItem {
	item := &nativepb.MediaItem{Modality: nativepb.Modality_MODALITY_IMAGE}
	switch {
	case image.URL == "":
		item.Source = &nativepb.MediaItem_RawBytes{RawBytes: image.Data}
	case strings.HasPrefix(image.URL, "data:"):
		item.Source = &nativepb.MediaItem_DataUri{DataUri: image.URL}
	default:
		item.Source = &nativepb.MediaItem_Url{Url: image.URL}
	}
	return item
}

func nativeDecoding(r *Request) *nativepb.DecodingParameters {
	decoding := &nativepb.DecodingParameters{
		FrequencyPenalty:  float32(r.FrequencyPenalty),
		PresencePenalty:   float32(r.PresencePenalty),
		RepetitionPenalty: float32(cmp.Or(r.RepetitionPenalty, 1)),
		LogitBias:         make(map[uint32]float32, len(r.LogitBias)),
	}
	for id, bias := range r.LogitBias {
		decoding.LogitBias[id] = float32(bias)
	}
	constraint := &nativepb.StructuredOutput{}
	switch {
	case r.Regex != "":
		constraint.Kind = &nativepb.StructuredOutput_Regex{Regex: r.Regex}
	case r.JSONSchema != "":
		constraint.Kind = &nativepb.StructuredOutput_Json{Json: r.JSONSchema}
	case r.EBNF != "":
		constraint.Kind = &nativepb.StructuredOutput_Grammar{Grammar: r.EBNF}
	case r.StructuralTag != "":
		constraint.Kind = &nativepb.StructuredOutput_StructuralTag{StructuralTag: r.StructuralTag}
	default:
		return decoding
	}
	decoding.StructuredOutput = constraint
	return decoding
}

func nativeStopping(r *Request) *nativepb.StoppingCriteria {
	stopping := &nativepb.StoppingCriteria{
		MaxNewTokens: uint32(max(r.maxNewTokens(), 0)), MinNewTokens: uint32(r.MinNewTokens), StopStrings: r.Stop, IgnoreEos: r.IgnoreEOS,
	}
	if !r.IgnoreEOS { // IgnoreEOS covers the stop tokens too, but vLLM would still stop at them.
		stopping.StopTokenIds = r.StopTokenIDs
	}
	return stopping
}

func nativeResponseOptions(r *Request) *nativepb.ResponseOptions {
	options := &nativepb.ResponseOptions{
		// The server matches stop strings only if it makes text. Where nobody reads that text, it keeps
		// special tokens, so that they see the text that SGLang's do.
		OutputText:        Ptr(r.Text != "" || len(r.Stop) > 0),
		SkipSpecialTokens: Ptr(r.Text != ""),
		OutputTokenIds:    true,
		OutputLogprobs:    r.wantsLogprobs(),
		PromptTokenIds:    r.scoresPrompt(),
		PromptLogprobs:    r.scoresPrompt(),
	}
	if r.TopLogprobs > 0 {
		options.OutputCandidates = &nativepb.CandidateTokens{Select: &nativepb.CandidateTokens_TopN{TopN: uint32(r.TopLogprobs)}}
		if r.scoresPrompt() {
			options.PromptCandidates = options.OutputCandidates
		}
	}
	if len(r.TokenIDsLogprob) > 0 {
		named := &nativepb.TokenIds{Ids: r.TokenIDsLogprob}
		options.OutputCandidates = &nativepb.CandidateTokens{Select: &nativepb.CandidateTokens_TokenIds{TokenIds: named}}
	}
	return options
}
