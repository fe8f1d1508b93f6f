package scheduler

import (
	"cmp"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"
)

const (
	// This many tokens stand in for no limit. SGLang lowers it to what the context has room for.
	endlessTokens = 1 << 30
	// SGLang takes any temperature below this for greedy.
	greedyBelow = 1e-6
)

// An optionSet says which options a call uses, under the names that dialects have for them.
type optionSet map[string]bool

// usedOptions covers each option that some dialect lacks, or has only as an extension.
func (r *Request) usedOptions() optionSet {
	media := r.Extra.GetMmInputs()
	return optionSet{
		"Logprobs":                           r.Logprobs,
		"TopLogprobs":                        r.TopLogprobs > 0,
		"PromptLogprobs":                     r.PromptLogprobs,
		"PromptLogprobsFrom":                 r.PromptLogprobsFrom > 0,
		"StructuralTag":                      r.StructuralTag != "",
		"Seed":                               r.Seed != nil,
		"Priority":                           r.Priority != 0,
		"CacheSalt":                          r.CacheSalt != "",
		"Images":                             len(r.Images) > 0,
		"InputEmbeds":                        len(r.InputEmbeds) > 0,
		"LoRAID":                             r.LoRAID != "",
		"LogitProcessor":                     r.LogitProcessor != "",
		"HiddenStates":                       r.HiddenStates,
		"RoutedExperts":                      r.wantsExperts(),
		"RepetitionPenalty":                  cmp.Or(r.RepetitionPenalty, 1) != 1,
		"TokenIDsLogprob":                    len(r.TokenIDsLogprob) > 0,
		"RequireReasoning":                   r.RequireReasoning,
		"Stop":                               len(r.Stop) > 0,
		"LogitBias":                          len(r.LogitBias) > 0,
		"StreamInterval":                     r.StreamInterval != 0,
		"CustomParams":                       len(r.CustomParams) > 0,
		"Extra.MmInputs":                     media != nil,
		"Extra.MmInputs without PixelValues": media != nil && media.PixelValues == nil && proto.Size(media) > 0,
		"Extra.DisaggregatedParams":          r.Extra.GetDisaggregatedParams() != nil,
		"Extra.DataParallelRank":             r.Extra != nil && r.Extra.DataParallelRank != nil,
		"Extra.LogMetrics":                   r.Extra.GetLogMetrics(),
		"Extra.Timestamp":                    r.Extra.GetTimestamp() != nil,
	}
}

func (l *link) unsupported(option, reason string) error {
	return &UnsupportedError{Option: option, Protocol: l.protocol(), Reason: reason}
}

// ignored is the error for an option that the server accepted and sent nothing for, as older ones do.
func (l *link) ignored(option string) error { return l.unsupported(option, "it sent nothing for it") }

// allow refuses the first of the used options that the dialect lacks.
func (l *link) allow(used optionSet) error {
	for _, option := range l.Lacks {
		if used[option] {
			return l.unsupported(option, "the protocol cannot carry it, or its engine ignores it")
		}
	}
	return nil
}

func atMost[T int | float64](l *link, option string, value, limit T) error {
	if limit == 0 || value <= limit {
		return nil
	}
	return l.unsupported(option, fmt.Sprintf("its limit is %v, got %v", limit, value))
}

// adapt returns the request that means to this engine what r means to the caller, or refuses a value
// that the engine would change. restore undoes its effect on the replies.
func (l *link) adapt(r Request) (Request, error) {
	if err := cmp.Or(
		atMost(l, "Temperature", r.temperature(), l.Limits.MaxTemperature),
		atMost(l, "TopLogprobs", r.TopLogprobs, l.Limits.TopLogprobs),
		atMost(l, "TokenIDsLogprob", len(r.TokenIDsLogprob), l.Limits.TokenIDsLogprob),
		atMost(l, "Stop", len(r.Stop), l.Limits.Stops),
		atMost(l, "StopTokenIDs", len(r.StopTokenIDs), l.Limits.StopTokenIDs),
		atMost(l, "StopTokenIDs with MinNewTokens", len(r.StopTokenIDs)*min(r.MinNewTokens, 1), l.Limits.DelayedStopTokenIDs),
		atMost(l, "LogitBias", len(r.LogitBias), l.Limits.Biases),
	); err != nil {
		return Request{}, err
	}
	switch temperature, low := r.temperature(), l.Limits.MinTemperature; {
	case temperature < greedyBelow && r.samples() > l.GreedyUpTo:
		// The logprobs stay the same too, since greedy sampling reports them at temperature 1.
		r.Temperature, r.TopK = Ptr(1.0), 1
	case temperature < greedyBelow && temperature < low:
		r.Temperature = Ptr(0.0)
	case temperature < low:
		return Request{}, l.unsupported("Temperature", fmt.Sprintf("it would raise %v to %v", temperature, low))
	}
	switch limit := r.maxNewTokens(); {
	case limit == 0 && l.NeedsOneToken:
		r.MaxNewTokens = Ptr(1)
	case limit == UntilContextFull && l.NeedsTokenLimit:
		r.MaxNewTokens = Ptr(endlessTokens)
	}
	if l.OverrunsConstraint && r.IgnoreEOS && r.isConstrained() {
		// A constraint allows EOS only at its end, so the two then mean the same.
		r.IgnoreEOS, r.StopTokenIDs = false, nil
	}
	if l.ChosenLeadsRows && r.TopLogprobs > 0 {
		// The chosen token may take the place of the last of the best.
		r.TopLogprobs = min(r.TopLogprobs+1, l.Limits.TopLogprobs)
	}
	return r, nil
}

// restore makes u the answer to r, the caller's own request, rather than to the adapted one.
func (l *link) restore(r *Request, u *update) {
	if l.NeedsOneToken && r.maxNewTokens() == 0 {
		u.tokenIDs, u.text, u.logprobs = nil, "", nil
		if end := u.finish; end != nil {
			u.finish = &finish{reason: end.reason, nextTokenLogprobs: end.nextTokenLogprobs, weightVersions: end.weightVersions}
			if end.reason == "stop" {
				u.finish.reason = "length"
			}
		}
	}
	if l.ScoresWholePrompt && r.logprobStart() < len(u.promptLogprobs) {
		u.promptLogprobs = u.promptLogprobs[r.logprobStart():]
	}
	if l.ChosenLeadsRows {
		for i := range u.logprobs {
			u.logprobs[i].Top = best(u.logprobs[i].Top, r.TopLogprobs)
		}
		for i := range u.promptLogprobs {
			u.promptLogprobs[i].Top = best(u.promptLogprobs[i].Top, r.TopLogprobs)
		}
	}
}

// best cuts a sorted row to count entries.
func best(row []Candidate, count int) []Candidate {
	if count == 0 {
		return nil
	}
	return slices.Clip(row[:min(count, len(row))])
}
