package scheduler

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"strconv"

	"google.golang.org/protobuf/types/known/structpb"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

// The protocol has no seed. This is its key in custom_params, and the name of that extension.
const seedKey = "sampling_seed"

// encodeRequest spells out every default, since servers disagree on what proto3's zeros mean.
// The request must be valid.
func encodeRequest(r *Request, streamed bool) (*sglangpb.GenerateRequest, error) {
	sampling := encodeSampling(r)
	var err error
	if sampling.CustomParams, err = encodeCustomParams(r); err != nil {
		return nil, fmt.Errorf("%w: CustomParams: %w", ErrInvalidRequest, err)
	}
	message := &sglangpb.GenerateRequest{
		RequestId:       r.RequestID,
		Tokenized:       &sglangpb.TokenizedInput{InputIds: r.InputIDs},
		SamplingParams:  sampling,
		ReturnLogprob:   r.wantsLogprobs(),
		LogprobStartLen: -1,
		TopLogprobsNum:  int32(r.TopLogprobs),
		TokenIdsLogprob: r.TokenIDsLogprob,
		Stream:          streamed,
	}
	if r.PromptLogprobs {
		message.LogprobStartLen = 0
	}
	return message, nil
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
	return sampling
}

func encodeCustomParams(r *Request) (*structpb.Struct, error) {
	if len(r.CustomParams) == 0 && r.Seed == nil {
		return nil, nil
	}
	params := map[string]any{}
	maps.Copy(params, r.CustomParams)
	if r.Seed != nil {
		params[seedKey] = *r.Seed
	}
	// By way of JSON, because structpb.NewStruct refuses typed slices, maps and structs.
	text, err := json.Marshal(params)
	if err != nil {
		return nil, err
	}
	encoded := &structpb.Struct{}
	return encoded, encoded.UnmarshalJSON(text)
}
