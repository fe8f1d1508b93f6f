package scheduler

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
)

// This file says what SGLang's own engine would die of, hang on or ignore, and how to read its
// reports. Its gRPC servers hand a request to the scheduler unchecked, and one error there ends the
// process.

const (
	// Beyond these a logit becomes infinite in float32, and the draw fails.
	maxScaledBias, minRepetitionPenalty = 1e38, 1e-20
	reservedID                          = "HEALTH_CHECK"
)

var (
	randomID       = regexp.MustCompile(`^[0-9a-f]{32}$`)
	printedAdapter = regexp.MustCompile(`^LoRARef\(lora_id=(\w+), lora_name=(.*?), lora_path=`)
	// The engine runs these as embedding models, though without --is-embedding it does not say so.
	pooling = regexp.MustCompile(`Classification|Reward|Embedding|Bidirectional|^Contriever$|^(Mistral|Qwen3|CLIP|Bert|XLMRoberta)Model$`)
	// transformers gives every model these.
	defaultLabels = map[int]string{0: "LABEL_0", 1: "LABEL_1"}
)

// checkForEngine refuses what no such engine survives, however it was started.
func (l *link) checkForEngine(r *Request) error {
	switch {
	case strings.HasPrefix(r.RequestID, reservedID):
		return l.unsupported("RequestID", "it may drop one that starts with "+reservedID)
	case r.MinNewTokens > 1 && r.isConstrained():
		return l.unsupported("MinNewTokens", "above 1 and with a constraint, the engine dies if they leave no token")
	case r.RepetitionPenalty != 0 && r.RepetitionPenalty < minRepetitionPenalty:
		return l.unsupported("RepetitionPenalty", "it is so small that the engine dies of an infinite logit")
	}
	temperature := r.temperature()
	if temperature < greedyBelow {
		temperature = 1
	}
	for _, bias := range r.LogitBias {
		if bias/temperature > maxScaledBias {
			return l.unsupported("LogitBias", "it is so large that the engine dies of an infinite logit")
		}
	}
	return nil
}

// dependsOnFlags reports whether only the engine's settings can clear r.
func (r *Request) dependsOnFlags() bool {
	return r.LoRAID != "" || r.MinNewTokens > 0 || len(r.Stop) > 0 ||
		r.RequireReasoning && r.isConstrained() || r.Extra.GetDisaggregatedParams() != nil
}

// checkFlags refuses an option that the engine's flags rule out. A flag that is not listed does not.
func (l *link) checkFlags(r *Request, flags map[string]any) error {
	parser, listsParser := flags["reasoning_parser"]
	switch {
	case r.MinNewTokens > 0 && flags["skip_tokenizer_init"] == true:
		return l.unsupported("MinNewTokens", "it was started with --skip-tokenizer-init")
	case len(r.Stop) > 0 && flags["skip_tokenizer_init"] == true:
		return l.unsupported("Stop", "it was started with --skip-tokenizer-init; package text matches stop strings for it")
	case r.RequireReasoning && r.isConstrained() && listsParser && (parser == nil || parser == ""):
		return l.unsupported("RequireReasoning", "it was started without --reasoning-parser")
	case r.Extra.GetDisaggregatedParams() != nil && flags["disaggregation_mode"] == "null":
		return l.unsupported("Extra.DisaggregatedParams", "it was started without --disaggregation-mode")
	}
	return nil
}

// adapterIDs maps each adapter's name and id to the id. It is nil if the server does not list them.
func adapterIDs(flags map[string]any) map[string]string {
	enabled, isListed := flags["enable_lora"]
	if !isListed {
		return nil
	}
	ids := map[string]string{}
	if enabled == false {
		return ids
	}
	entries, _ := flags["lora_paths"].([]any)
	for _, entry := range entries {
		// A release lists the engine's record of an adapter either whole or printed.
		record, _ := entry.(map[string]any)
		id, _ := record["lora_id"].(string)
		name, _ := record["lora_name"].(string)
		if printed := printedAdapter.FindStringSubmatch(fmt.Sprint(entry)); printed != nil {
			id, name = printed[1], printed[2]
		}
		if id == "" {
			return nil
		}
		ids[name], ids[id] = id, id
	}
	return ids
}

// idsToAbort returns prefixes of the engine's names for a stream's samples, as narrow as can be.
//
// Sample i of several is "<id>-<i>", so ten prefixes cover any number. A lone sample has the id
// itself, which may be the start of another request's unless it is one of our random ones.
// Where each sample is a call with an id of its own, Abort needs each of those exactly.
func (l *link) idsToAbort(r *Request) (ids []string) {
	if r.samples() == 1 || l.CopiesNeedOwnIDs {
		if randomID.MatchString(r.RequestID) {
			ids = append(ids, r.RequestID)
		}
		for index := 1; index < r.samples(); index++ {
			ids = append(ids, l.idOfCopy(r.RequestID, index))
		}
		return ids
	}
	for digit := range min(r.samples(), 10) {
		ids = append(ids, fmt.Sprintf("%s-%d", r.RequestID, digit))
	}
	return ids
}

// correctModel puts right the fields that the engine leaves at a default.
func correctModel(info *ModelInfo) {
	names := info.Architectures
	info.IsGeneration = info.IsGeneration && !slices.ContainsFunc(names, pooling.MatchString)
	mayClassify := len(names) == 0 || strings.Contains(strings.Join(names, " "), "Classification")
	if info.IsGeneration || maps.Equal(info.Labels, defaultLabels) && !mayClassify {
		info.Labels, info.NumLabels = nil, 0
	}
	if info.ServedModelName == "" {
		info.ServedModelName = info.ModelPath
	}
}
