package scheduler

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

// encodeRequest spells out every default, since servers disagree on what proto3's zeros mean.
// The request must be valid.
func encodeRequest(r *Request, streamed bool) (*sglangpb.GenerateRequest, error) {
	sampling := encodeSampling(r)
	var err error
	if sampling.CustomParams, err = encodeCustomParams(r); err != nil {
		return nil, fmt.Errorf("%w: CustomParams: %w", ErrInvalidRequest, err)
	}
	message := &sglangpb.GenerateRequest{
		RequestId:            r.RequestID,
		Tokenized:            &sglangpb.TokenizedInput{InputIds: r.InputIDs},
		SamplingParams:       sampling,
		ReturnLogprob:        r.wantsLogprobs(),
		LogprobStartLen:      -1,
		TopLogprobsNum:       int32(r.TopLogprobs),
		TokenIdsLogprob:      r.TokenIDsLogprob,
		Stream:               streamed,
		MmInputs:             encodeImages(r.Images),
		InputEmbeds:          slices.Concat(r.InputEmbeds...),
		LoraId:               r.LoRAID,
		ReturnHiddenStates:   r.HiddenStates,
		CustomLogitProcessor: r.LogitProcessor,
		RequireReasoning:     r.RequireReasoning,
	}
	if r.scoresPrompt() {
		message.LogprobStartLen = int32(r.logprobStart())
	}
	if r.Extra != nil {
		proto.Merge(message, r.Extra)
	}
	return message, nil
}

func encodeImages(images []Image) *sglangpb.MultimodalInputs {
	if len(images) == 0 {
		return nil
	}
	// Files and URLs have a list each, so a mixture travels as URLs to keep its order.
	asURLs := slices.ContainsFunc(images, func(image Image) bool { return image.URL != "" })
	inputs := &sglangpb.MultimodalInputs{}
	for _, image := range images {
		if asURLs {
			inputs.ImageUrls = append(inputs.ImageUrls, image.asURL())
		} else {
			inputs.ImageData = append(inputs.ImageData, image.Data)
		}
	}
	return inputs
}

func (i Image) asURL() string {
	if i.URL != "" {
		return i.URL
	}
	return "data:;base64," + base64.StdEncoding.EncodeToString(i.Data)
}

func encodeSampling(r *Request) *sglangpb.SamplingParams {
	sampling := &sglangpb.SamplingParams{
		N:                          uint32(r.samples()),
		MinNewTokens:               uint32(r.MinNewTokens),
		Temperature:                float32(r.temperature()),
		TopP:                       float32(cmp.Or(r.TopP, 1)),
		TopK:                       int32(cmp.Or(r.TopK, -1)),
		MinP:                       float32(r.MinP),
		FrequencyPenalty:           float32(r.FrequencyPenalty),
		PresencePenalty:            float32(r.PresencePenalty),
		RepetitionPenalty:          float32(cmp.Or(r.RepetitionPenalty, 1)),
		LogitBias:                  make(map[string]float32, len(r.LogitBias)),
		Stop:                       r.Stop,
		StopTokenIds:               r.StopTokenIDs,
		IgnoreEos:                  r.IgnoreEOS,
		SkipSpecialTokens:          true,
		SpacesBetweenSpecialTokens: true,
	}
	if limit := r.maxNewTokens(); limit != UntilContextFull {
		sampling.MaxNewTokens = Ptr(uint32(limit))
	}
	if r.StreamInterval != 0 {
		sampling.StreamInterval = Ptr(int32(r.StreamInterval))
	}
	for id, bias := range r.LogitBias {
		sampling.LogitBias[strconv.FormatUint(uint64(id), 10)] = float32(bias)
	}
	switch {
	case r.Regex != "":
		sampling.Constraint = &sglangpb.SamplingParams_Regex{Regex: r.Regex}
	case r.JSONSchema != "":
		sampling.Constraint = &sglangpb.SamplingParams_JsonSchema{JsonSchema: r.JSONSchema}
	case r.EBNF != "":
		sampling.Constraint = &sglangpb.SamplingParams_EbnfGrammar{EbnfGrammar: r.EBNF}
	case r.StructuralTag != "":
		sampling.Constraint = &sglangpb.SamplingParams_StructuralTag{StructuralTag: r.StructuralTag}
	}
	return sampling
}

func encodeCustomParams(r *Request) (*structpb.Struct, error) {
	params := map[string]any{}
	maps.Copy(params, r.CustomParams)
	for _, used := range r.customExtensions() {
		params[used.name] = used.value
	}
	if len(params) == 0 {
		return nil, nil
	}
	// By way of JSON, because structpb.NewStruct refuses typed slices, maps and structs.
	text, err := json.Marshal(params)
	if err != nil {
		return nil, err
	}
	encoded := &structpb.Struct{}
	return encoded, encoded.UnmarshalJSON(text)
}
