package scheduler

import (
	"cmp"
	"context"
	"iter"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"

	apipb "example.com/sglang-scheduler/bindings/golang/gen/sglang_api_v1"
	"example.com/sglang-scheduler/bindings/golang/internal/optional"
)

// sglangAPICodec speaks sglang.api.v1. This file encodes Generate, codec_sglang_api_stream.go decodes
// its replies, and codec_sglang_api_rpcs.go has the other calls.
type sglangAPICodec struct{ bareCodec }

func (sglangAPICodec) encodeGenerate(_ *link, g *generation) (generateCall, error) {
	message, err := apiRequest(g)
	return func(ctx context.Context, l *link) iter.Seq2[update, error] {
		return func(yield func(update, error) bool) {
			isFirst := true
			for u, err := range apiStream(ctx, l, g, message) {
				// The other protocols cut a limit to what the context has room for.
				if isFirst && err != nil && strings.Contains(err.Error(), overBudget) {
					apiStream(ctx, l, g, withoutLimit(message))(yield)
					return
				}
				if isFirst = false; !yield(u, err) {
					return
				}
			}
		}
	}, err
}

// This is how the server refuses a limit that does not fit the context.
const overBudget = "Requested token count exceeds"

func apiStream(ctx context.Context, l *link, g *generation, message *apipb.GenerateRequest) iter.Seq2[update, error] {
	frames := &frameReader{link: l, request: g}
	return decodedStream(ctx, l, "Generate", message, frames.decode)
}

func withoutLimit(message *apipb.GenerateRequest) *apipb.GenerateRequest {
	message = proto.CloneOf(message)
	sampling := message.SamplingParams.GetOne()
	sampling.MaxNewTokens, sampling.UseRemainingContext = nil, Ptr(true)
	return message
}

func apiRequest(g *generation) (*apipb.GenerateRequest, error) {
	r := &g.Request
	sampling, err := apiSampling(r)
	message := &apipb.GenerateRequest{
		Rid:              apiString(r.RequestID),
		Text:             apiString(r.Text),
		InputIds:         apiTokenIDs(r.InputIDs),
		Stream:           Ptr(g.streamed),
		SamplingParams:   &apipb.SamplingParamsOrList{Value: &apipb.SamplingParamsOrList_One{One: sampling}},
		ReturnLogprob:    apiFlag(r.wantsLogprobs()),
		TokenIdsLogprob:  apiTokenIDs(r.TokenIDsLogprob),
		CacheSalt:        apiString(r.CacheSalt),
		RequireReasoning: optional.UnlessZero(r.RequireReasoning),
		LoraPath:         apiOptionalString(r.LoRAID),
	}
	if r.scoresPrompt() {
		message.LogprobStartLen = apiInt(r.logprobStart())
		message.ReturnPromptTokenIds = r.Text != ""
	}
	if r.TopLogprobs > 0 {
		message.TopLogprobsNum = apiInt(r.TopLogprobs)
	}
	return message, err
}

// apiSampling spells out every default, since the server's own may come from the model or a flag.
func apiSampling(r *Request) (*apipb.SamplingParams, error) {
	sampling := &apipb.SamplingParams{
		MinNewTokens:               Ptr(int64(r.MinNewTokens)),
		Temperature:                Ptr(r.temperature()),
		TopP:                       Ptr(cmp.Or(r.TopP, 1)),
		TopK:                       Ptr(int64(cmp.Or(r.TopK, -1))),
		MinP:                       Ptr(r.MinP),
		FrequencyPenalty:           Ptr(r.FrequencyPenalty),
		PresencePenalty:            Ptr(r.PresencePenalty),
		RepetitionPenalty:          Ptr(cmp.Or(r.RepetitionPenalty, 1)),
		LogitBias:                  make(map[string]float64, len(r.LogitBias)),
		IgnoreEos:                  Ptr(r.IgnoreEOS),
		SkipSpecialTokens:          Ptr(true),
		SpacesBetweenSpecialTokens: Ptr(true),
		NoStopTrim:                 Ptr(false),
		StreamInterval:             optional.UnlessZero(int64(r.StreamInterval)),
		Regex:                      optional.UnlessZero(r.Regex),
		JsonSchema:                 optional.UnlessZero(r.JSONSchema),
		Ebnf:                       optional.UnlessZero(r.EBNF),
		StructuralTag:              optional.UnlessZero(r.StructuralTag),
	}
	if limit := r.maxNewTokens(); limit == UntilContextFull {
		sampling.UseRemainingContext = Ptr(true)
	} else {
		sampling.MaxNewTokens = Ptr(int64(limit))
	}
	if r.Seed != nil {
		sampling.SamplingSeed = Ptr(int64(*r.Seed))
	}
	if len(r.Stop) > 0 {
		sampling.Stop = &apipb.StringOrList{Value: &apipb.StringOrList_Many{Many: &apipb.StringList{Items: r.Stop}}}
	}
	if len(r.StopTokenIDs) > 0 {
		sampling.StopTokenIds = &apipb.Int64List{Items: converted[int64](r.StopTokenIDs)}
	}
	for id, bias := range r.LogitBias {
		sampling.LogitBias[strconv.FormatUint(uint64(id), 10)] = bias
	}
	if len(r.CustomParams) > 0 {
		text, _, err := encodeCustomParams(r.CustomParams)
		if err != nil {
			return nil, err
		}
		sampling.CustomParams = Ptr(string(text))
	}
	return sampling, nil
}

// Most fields hold one value, or one for each prompt of a batch. The functions below wrap one value,
// and all but apiInt leave the field unset for an empty one.

func apiString(value string) *apipb.StringOrList {
	if value == "" {
		return nil
	}
	return &apipb.StringOrList{Value: &apipb.StringOrList_One{One: value}}
}

func apiOptionalString(value string) *apipb.OptionalStringOrList {
	if value == "" {
		return nil
	}
	return &apipb.OptionalStringOrList{Value: &apipb.OptionalStringOrList_One{One: &apipb.OptionalString{Value: &value}}}
}

func apiTokenIDs(ids []uint32) *apipb.TokenIdsOrList {
	if len(ids) == 0 {
		return nil
	}
	return &apipb.TokenIdsOrList{Value: &apipb.TokenIdsOrList_One{One: &apipb.TokenIds{Ids: converted[int64](ids)}}}
}

func apiFlag(isOn bool) *apipb.BoolOrList {
	if !isOn {
		return nil
	}
	return &apipb.BoolOrList{Value: &apipb.BoolOrList_One{One: true}}
}

func apiInt(value int) *apipb.Int64OrList {
	return &apipb.Int64OrList{Value: &apipb.Int64OrList_One{One: int64(value)}}
}
