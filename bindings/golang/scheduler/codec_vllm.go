package scheduler

import (
	"cmp"
	"context"
	"iter"
	"math"

	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/gen/vllm"
)

// vllmCodec speaks VllmEngine. Its other calls are in vllm_admin.go.
type vllmCodec struct{}

func (vllmCodec) encode(r *Request, streamed bool) (proto.Message, error) {
	sampling, err := vllmSampling(r)
	message := &vllmpb.GenerateRequest{
		RequestId:      r.RequestID,
		Input:          &vllmpb.GenerateRequest_Tokenized{Tokenized: &vllmpb.TokenizedInput{InputIds: r.InputIDs}},
		SamplingParams: sampling,
		Stream:         streamed,
	}
	if r.Extra != nil {
		message.DataParallelRank = r.Extra.DataParallelRank
	}
	if len(r.Images) > 0 {
		message.MediaRefs = &vllmpb.MediaRefs{}
	}
	for _, image := range r.Images {
		message.MediaRefs.Items = append(message.MediaRefs.Items, &vllmpb.MediaRef{Modality: vllmpb.Modality_IMAGE, Url: image.asURL()})
	}
	return message, err
}

// vllmSampling leaves skip_special_tokens off, so that stop strings see the text that SGLang's do.
func vllmSampling(r *Request) (*vllmpb.SamplingParams, error) {
	sampling := &vllmpb.SamplingParams{
		N:                          uint32(r.samples()),
		MinTokens:                  uint32(r.MinNewTokens),
		Temperature:                Ptr(float32(r.temperature())),
		TopP:                       float32(cmp.Or(r.TopP, 1)),
		TopK:                       uint32(max(r.TopK, 0)),
		MinP:                       float32(r.MinP),
		FrequencyPenalty:           float32(r.FrequencyPenalty),
		PresencePenalty:            float32(r.PresencePenalty),
		RepetitionPenalty:          float32(cmp.Or(r.RepetitionPenalty, 1)),
		LogitBias:                  make(map[int32]float32, len(r.LogitBias)),
		Stop:                       r.Stop,
		IgnoreEos:                  r.IgnoreEOS,
		SpacesBetweenSpecialTokens: true,
	}
	if !r.IgnoreEOS { // vLLM would still stop at them.
		sampling.StopTokenIds = r.StopTokenIDs
	}
	if limit := r.maxNewTokens(); limit != UntilContextFull {
		sampling.MaxTokens = Ptr(uint32(limit))
	}
	if r.Seed != nil {
		sampling.Seed = Ptr(int32(*r.Seed))
	}
	if r.wantsLogprobs() {
		sampling.Logprobs = Ptr(int32(r.TopLogprobs))
	}
	if r.scoresPrompt() {
		sampling.PromptLogprobs = Ptr(int32(r.TopLogprobs))
	}
	for id, bias := range r.LogitBias {
		if id > math.MaxInt32 {
			return nil, invalidf("LogitBias[%d] is beyond any vocabulary", id)
		}
		sampling.LogitBias[int32(id)] = float32(bias)
	}
	switch {
	case r.Regex != "":
		sampling.Constraint = &vllmpb.SamplingParams_Regex{Regex: r.Regex}
	case r.JSONSchema != "":
		sampling.Constraint = &vllmpb.SamplingParams_JsonSchema{JsonSchema: r.JSONSchema}
	case r.EBNF != "":
		sampling.Constraint = &vllmpb.SamplingParams_Grammar{Grammar: r.EBNF}
	case r.StructuralTag != "":
		sampling.Constraint = &vllmpb.SamplingParams_StructuralTag{StructuralTag: r.StructuralTag}
	}
	return sampling, nil
}

// A server from before media_refs would skip the field, so it has to say that it reads them.
func (vllmCodec) extensions(r *Request) []extension { return imageExtension(r.Images) }

func (vllmCodec) generate(ctx context.Context, l *link, request proto.Message) iter.Seq2[*sglangpb.GenerateResponse, error] {
	return func(yield func(*sglangpb.GenerateResponse, error) bool) {
		for response, err := range serverStream[vllmpb.GenerateResponse](ctx, l, "Generate", request) {
			if !yield(vllmResponse(response), err) {
				return
			}
		}
	}
}

// vllmResponse passes on a streamed complete's count of the last step alone. That is never more than
// the chunks have brought, so its repeated tokens are not taken for new ones.
func vllmResponse(response *vllmpb.GenerateResponse) *sglangpb.GenerateResponse {
	if chunk := response.GetChunk(); chunk != nil {
		return &sglangpb.GenerateResponse{Response: &sglangpb.GenerateResponse_Chunk{Chunk: &sglangpb.GenerateStreamChunk{
			Index: chunk.Index, TokenIds: chunk.TokenIds, PromptTokens: chunk.PromptTokens, CachedTokens: chunk.CachedTokens,
			OutputLogprobs: vllmOutputLogprobs(chunk.OutputLogprobs), InputLogprobs: vllmInputLogprobs(chunk.InputLogprobs),
		}}}
	}
	end := response.GetComplete()
	if end == nil {
		return &sglangpb.GenerateResponse{}
	}
	complete := &sglangpb.GenerateComplete{
		Index: end.Index, OutputIds: end.OutputIds, FinishReason: end.FinishReason,
		PromptTokens: end.PromptTokens, CachedTokens: end.CachedTokens, CompletionTokens: end.CompletionTokens,
		OutputLogprobs: vllmOutputLogprobs(end.OutputLogprobs), InputLogprobs: vllmInputLogprobs(end.InputLogprobs),
	}
	switch matched := end.MatchedStop.(type) {
	case *vllmpb.GenerateComplete_MatchedTokenId:
		complete.MatchedStop = &sglangpb.GenerateComplete_MatchedTokenId{MatchedTokenId: matched.MatchedTokenId}
	case *vllmpb.GenerateComplete_MatchedStopStr:
		complete.MatchedStop = &sglangpb.GenerateComplete_MatchedStopStr{MatchedStopStr: matched.MatchedStopStr}
	}
	return &sglangpb.GenerateResponse{Response: &sglangpb.GenerateResponse_Complete{Complete: complete}}
}

func vllmOutputLogprobs(wire *vllmpb.OutputLogProbs) *sglangpb.OutputLogProbs {
	if wire == nil {
		return nil
	}
	return &sglangpb.OutputLogProbs{TokenIds: wire.TokenIds, TokenLogprobs: wire.TokenLogprobs, TopLogprobs: vllmRows(wire.TopLogprobs)}
}

func vllmInputLogprobs(wire *vllmpb.InputLogProbs) *sglangpb.InputLogProbs {
	if wire == nil {
		return nil
	}
	logprobs := &sglangpb.InputLogProbs{TokenIds: wire.TokenIds, TopLogprobs: vllmRows(wire.TopLogprobs)}
	for _, entry := range wire.TokenLogprobs {
		logprobs.TokenLogprobs = append(logprobs.TokenLogprobs, &sglangpb.InputTokenLogProb{Value: entry.Value})
	}
	return logprobs
}

func vllmRows(wire []*vllmpb.TopLogProbs) []*sglangpb.TopLogProbs {
	rows := make([]*sglangpb.TopLogProbs, len(wire))
	for i, row := range wire {
		rows[i] = &sglangpb.TopLogProbs{TokenIds: row.TokenIds, Values: row.Values}
	}
	return rows
}
