package scheduler

import (
	"cmp"
	"math"

	"example.com/sglang-scheduler/bindings/golang/gen/vllm"
)

// vllmCodec speaks VllmEngine. This file has Generate, and codec_vllm_rpcs.go the other calls.
type vllmCodec struct{ smgCodec }

func (vllmCodec) encodeGenerate(_ *link, g *generation) (generateCall, error) {
	r := &g.Request
	sampling, err := vllmSampling(r)
	message := &vllmpb.GenerateRequest{
		RequestId:      r.RequestID,
		Input:          &vllmpb.GenerateRequest_Tokenized{Tokenized: &vllmpb.TokenizedInput{InputIds: r.InputIDs}},
		SamplingParams: sampling,
		Stream:         g.streamed,
	}
	if r.Extra != nil {
		message.DataParallelRank = r.Extra.DataParallelRank
	}
	if err == nil && r.Extra.GetMmInputs() != nil {
		message.MmInputs, err = vllmTensors(r)
	}
	if len(r.Images) > 0 {
		message.MediaRefs = &vllmpb.MediaRefs{}
	}
	for _, image := range r.Images {
		message.MediaRefs.Items = append(message.MediaRefs.Items, &vllmpb.MediaRef{Modality: vllmpb.Modality_IMAGE, Url: image.asURL()})
	}
	return generateWith("Generate", message, decodeVLLMResponse), err
}

// vllmTensors copies the fields of Extra.MmInputs that vLLM's message has too, and refuses any other.
func vllmTensors(r *Request) (*vllmpb.MultimodalInputs, error) {
	source := r.Extra.MmInputs
	if len(source.ImageUrls)+len(source.VideoUrls)+len(source.AudioUrls)+len(source.Modalities)+
		len(source.ImageData)+len(source.VideoData)+len(source.AudioData) > 0 {
		return nil, invalidf("Extra.MmInputs has files, URLs or Modalities, but vLLM's has only tensors and their places")
	}
	inputs := &vllmpb.MultimodalInputs{ImTokenId: source.ImTokenId, ModelSpecificTensors: map[string]*vllmpb.TensorData{}}
	if pixels := source.PixelValues; pixels != nil {
		inputs.PixelValues = vllmTensor(pixels.Data, pixels.Shape, pixels.Dtype)
	}
	for name, tensor := range source.ModelSpecificTensors {
		inputs.ModelSpecificTensors[name] = vllmTensor(tensor.GetData(), tensor.GetShape(), tensor.GetDtype())
	}
	for _, place := range source.MmPlaceholders {
		inputs.MmPlaceholders = append(inputs.MmPlaceholders, &vllmpb.PlaceholderRange{Offset: place.GetOffset(), Length: place.GetLength()})
	}
	return inputs, nil
}

func vllmTensor(data []byte, shape []uint32, dtype string) *vllmpb.TensorData {
	tensor := &vllmpb.TensorData{Shape: shape, Dtype: dtype}
	if len(data) > 0 {
		tensor.Payload = &vllmpb.TensorData_Inline{Inline: data}
	}
	return tensor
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
	if !r.IgnoreEOS { // IgnoreEOS covers the stop tokens too, but vLLM would still stop at them.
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

func decodeVLLMResponse(response *vllmpb.GenerateResponse) (update, bool, error) {
	if chunk := response.GetChunk(); chunk != nil {
		decoded, err := decodeVLLMSample(chunk, chunk.TokenIds)
		return decoded, true, err
	}
	complete := response.GetComplete()
	if complete == nil {
		return update{}, false, nil
	}
	decoded, err := decodeVLLMSample(complete, complete.OutputIds)
	// A streamed complete counts only the last step. That is never more than the chunks have brought,
	// so the tokens that it repeats are not taken for new ones.
	decoded.finish = &finish{
		totalTokens: int(complete.CompletionTokens), reason: complete.FinishReason, matchedStop: complete.GetMatchedStopStr(),
	}
	if matched, ok := complete.MatchedStop.(*vllmpb.GenerateComplete_MatchedTokenId); ok {
		decoded.finish.matchedTokenID = Ptr(matched.MatchedTokenId)
	}
	return decoded, true, err
}

// A vllmSample has the fields that chunks and completes share.
type vllmSample interface {
	GetIndex() uint32
	GetPromptTokens() uint32
	GetCachedTokens() uint32
	GetOutputLogprobs() *vllmpb.OutputLogProbs
	GetInputLogprobs() *vllmpb.InputLogProbs
}

func decodeVLLMSample(message vllmSample, tokenIDs []uint32) (update, error) {
	decoded := update{
		index: int(message.GetIndex()), tokenIDs: tokenIDs,
		promptTokens: int(message.GetPromptTokens()), cachedTokens: int(message.GetCachedTokens()),
	}
	var outputErr, inputErr error
	if output := message.GetOutputLogprobs(); output != nil {
		decoded.hasTop = len(output.TopLogprobs) > 0
		decoded.logprobs, outputErr = zipTokenLogprobs(output.TokenIds, output.TokenLogprobs, output.TopLogprobs, nil)
	}
	if input := message.GetInputLogprobs(); input != nil {
		valueOf := func(entry *vllmpb.InputTokenLogProb) *float32 { return entry.Value }
		decoded.promptHasTop = len(input.TopLogprobs) > 0
		decoded.promptLogprobs, inputErr = zipPromptLogprobs(input.TokenIds, input.TokenLogprobs, valueOf, input.TopLogprobs)
	}
	return decoded, cmp.Or(outputErr, inputErr)
}
