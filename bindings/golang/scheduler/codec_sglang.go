package scheduler

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	rc2pb "example.com/sglang-scheduler/bindings/golang/gen/sglang_0_5_3rc2"
	"example.com/sglang-scheduler/bindings/golang/internal/dialect"
)

// sglangCodec speaks SglangScheduler with the superset's messages, which fit every revision from
// sglang 0.5.3.post1 on. This file encodes Generate, codec_sglang_stream.go decodes its replies, and
// codec_sglang_rpcs.go has the other calls.
type sglangCodec struct{ smgCodec }

func (sglangCodec) encodeGenerate(_ *link, g *generation) (generateCall, error) {
	message, err := sglangRequest(g)
	return generateWith("Generate", message, decodeSGLangResponse), err
}

// rc2Codec speaks sglang 0.5.3rc2, which numbers the fields of SamplingParams differently from 17 on.
type rc2Codec struct{ sglangCodec }

func (rc2Codec) encodeGenerate(_ *link, g *generation) (generateCall, error) {
	message, err := sglangRequest(g)
	if err != nil {
		return nil, err
	}
	s := message.SamplingParams
	err = renumber(s, &rc2pb.SamplingParams{N: int32(s.N), MinNewTokens: int32(s.MinNewTokens), IgnoreEos: s.IgnoreEos})
	return generateWith("Generate", message, decodeSGLangResponse), err
}

// renumber replaces three fields of s with their namesakes in an early revision's message.
func renumber(s *sglangpb.SamplingParams, early proto.Message) error {
	renumbered, err := proto.Marshal(early)
	// Unknown fields are sent as they are, which spares a copy of the prompt.
	s.N, s.MinNewTokens, s.IgnoreEos = 0, 0, false
	s.ProtoReflect().SetUnknown(renumbered)
	return err
}

// sglangRequest spells out every default, since servers disagree on what proto3's zeros mean.
func sglangRequest(g *generation) (*sglangpb.GenerateRequest, error) {
	r := &g.Request
	sampling := sglangSampling(r)
	var err error
	if sampling.CustomParams, err = sglangCustomParams(r); err != nil {
		return nil, err
	}
	message := &sglangpb.GenerateRequest{
		RequestId:            r.RequestID,
		Tokenized:            &sglangpb.TokenizedInput{InputIds: r.InputIDs},
		SamplingParams:       sampling,
		ReturnLogprob:        r.wantsLogprobs(),
		LogprobStartLen:      -1,
		TopLogprobsNum:       int32(r.TopLogprobs),
		TokenIdsLogprob:      r.TokenIDsLogprob,
		Stream:               g.streamed,
		MmInputs:             sglangImages(r.Images),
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

func sglangImages(images []Image) *sglangpb.MultimodalInputs {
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

func sglangSampling(r *Request) *sglangpb.SamplingParams {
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

// sglangCustomParams adds the options for which the protocol has no field to the caller's own values.
func sglangCustomParams(r *Request) (*structpb.Struct, error) {
	params := map[string]any{}
	maps.Copy(params, r.CustomParams)
	for _, each := range []struct {
		option, key string
		isSet       bool
		value       any
	}{
		{"Seed", dialect.SamplingSeed, r.Seed != nil, valueOr(r.Seed, 0)},
		{"Priority", dialect.Priority, r.Priority != 0, r.Priority},
		{"CacheSalt", dialect.CacheSalt, r.CacheSalt != "", r.CacheSalt},
		{"RoutedExpertsFrom", dialect.ExpertsFrom, r.wantsExperts(), r.RoutedExpertsFrom},
	} {
		if !each.isSet {
			continue
		}
		if given, both := params[each.key]; both && !sameJSON(given, each.value) {
			return nil, invalidf("%s and CustomParams[%q] differ", each.option, each.key)
		}
		params[each.key] = each.value
	}
	if len(params) == 0 {
		return nil, nil
	}
	_, encoded, err := encodeCustomParams(params)
	return encoded, err
}

// encodeCustomParams returns params both as JSON and as a message.
func encodeCustomParams(params map[string]any) ([]byte, *structpb.Struct, error) {
	// The values go by way of JSON, because structpb.NewStruct refuses typed slices, maps and structs.
	encoded := &structpb.Struct{}
	text, err := json.Marshal(params)
	if err == nil {
		err = encoded.UnmarshalJSON(text)
	}
	if err != nil {
		return nil, nil, fmt.Errorf("%w: CustomParams: %w", ErrInvalidRequest, err)
	}
	if !fits(structpb.NewStructValue(encoded), maxStructDepth) {
		return nil, nil, invalidf("CustomParams is nested too deeply for protobuf")
	}
	return text, encoded, nil
}

// The servers' parsers read 100 levels of messages, and the sampling parameters are the first.
const maxStructDepth = 99

// fits counts three levels of messages for a map, and two for a list.
func fits(value *structpb.Value, room int) bool {
	for _, each := range value.GetStructValue().GetFields() {
		if !fits(each, room-3) {
			return false
		}
	}
	for _, each := range value.GetListValue().GetValues() {
		if !fits(each, room-2) {
			return false
		}
	}
	return room >= 0
}

// sameJSON compares two values as they would be sent, so that 7 and 7.0 are the same.
func sameJSON(a, b any) bool {
	textA, errA := json.Marshal(a)
	textB, errB := json.Marshal(b)
	return errA == nil && errB == nil && string(textA) == string(textB)
}
