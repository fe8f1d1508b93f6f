package fakeworker

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

const (
	// The fake honours the seed and the salt by doing nothing, as it has no randomness or cache.
	extensions = "sampling_seed priority cache_salt"
	needsModel = " needs a model, which the fake lacks: use schedulertest.Start"
	maxSamples = 1024
)

// checkInput refuses what the real server would, of the fields that Generate and Embed share.
func checkInput(r request, longest int) error {
	switch ids := r.GetTokenized().GetInputIds(); {
	case r.GetRequestId() == "":
		return fmt.Errorf("request_id must not be empty")
	case len(ids) == 0:
		return fmt.Errorf("tokenized.input_ids must not be empty")
	case len(ids) > longest:
		return fmt.Errorf("tokenized.input_ids: the prompt has %d tokens, but the limit is %d", len(ids), longest)
	case slices.Max(ids) >= vocabSize:
		return fmt.Errorf("tokenized.input_ids must be from 0 to %d, got %d", vocabSize-1, slices.Max(ids))
	}
	return nil
}

// checkRequest refuses what the real server would.
func checkRequest(r *sglangpb.GenerateRequest) error {
	ids, s := r.GetTokenized().GetInputIds(), r.GetSamplingParams()
	if err := checkInput(r, contextLength-1); err != nil {
		return err
	}
	if slices.Contains(s.GetStop(), "") {
		return fmt.Errorf("stop must not hold an empty string")
	}
	type bound struct {
		field            string
		value, low, high float64
	}
	bounds := []bound{
		{"n", float64(s.GetN()), 0, maxSamples},
		{"temperature", float64(s.GetTemperature()), 0, math.MaxFloat32},
		{"top_p", float64(s.GetTopP()), 0, 1},
		{"top_k", float64(s.GetTopK()), -1, math.MaxInt32},
		{"min_p", float64(s.GetMinP()), 0, 1},
		{"frequency_penalty", float64(s.GetFrequencyPenalty()), -2, 2},
		{"presence_penalty", float64(s.GetPresencePenalty()), -2, 2},
		{"repetition_penalty", float64(s.GetRepetitionPenalty()), 0, 2},
		{"stream_interval", float64(s.GetStreamInterval()), 0, math.MaxInt32},
	}
	if s != nil && s.MaxNewTokens != nil {
		bounds = append(bounds, bound{"min_new_tokens", float64(s.MinNewTokens), 0, float64(*s.MaxNewTokens)})
	}
	if r.ReturnLogprob {
		bounds = append(bounds,
			bound{"logprob_start_len", float64(r.LogprobStartLen), -1, float64(len(ids))},
			bound{"top_logprobs_num", float64(r.TopLogprobsNum), 0, vocabSize},
			bound{"token_ids_logprob", highest(r.TokenIdsLogprob), 0, vocabSize - 1})
	}
	for _, b := range bounds {
		// The test is phrased so that NaN fails it too.
		if !(b.value >= b.low && b.value <= b.high) {
			return fmt.Errorf("%s must be from %v to %v, got %v", b.field, b.low, b.high, b.value)
		}
	}
	return nil
}

func highest(ids []uint32) float64 {
	if len(ids) == 0 {
		return 0
	}
	return float64(slices.Max(ids))
}

// checkSupported refuses what only a model could do. Dictated output overrides some of that.
func checkSupported(r *sglangpb.GenerateRequest, dictated bool) error {
	s := r.GetSamplingParams()
	for _, option := range []struct {
		field string
		used  bool
	}{
		{"mm_inputs", r.MmInputs != nil},
		{"return_hidden_states", r.ReturnHiddenStates},
		{"disaggregated_params", r.DisaggregatedParams != nil},
		{"custom_logit_processor", r.CustomLogitProcessor != ""},
		{"input_embeds", len(r.InputEmbeds) > 0},
		{"lora_id", r.LoraId != ""},
		{"data_parallel_rank", r.GetDataParallelRank() != 0},
		{"require_reasoning", !dictated && r.RequireReasoning},
		{"logit_bias", !dictated && len(s.GetLogitBias()) > 0},
		{"regex", !dictated && s.GetRegex() != ""},
		{"json_schema", !dictated && s.GetJsonSchema() != ""},
		{"ebnf_grammar", !dictated && s.GetEbnfGrammar() != ""},
		{"structural_tag", !dictated && s.GetStructuralTag() != ""},
	} {
		if option.used {
			return fmt.Errorf("%s%s", option.field, needsModel)
		}
	}
	for key := range s.GetCustomParams().GetFields() {
		if !slices.Contains(strings.Fields(extensions), key) {
			return fmt.Errorf("custom_params: %q is not among %s", key, extensions)
		}
	}
	return nil
}
