package scheduler

import (
	"cmp"
	"fmt"
	"slices"
)

// Stands in for no limit. SGLang lowers it to what the context has room for.
const endlessTokens = 1 << 30

// usedOptions says, for each option that some dialect lacks, whether r sets it.
func (r *Request) usedOptions() map[string]bool {
	media := r.Extra.GetMmInputs()
	return map[string]bool{
		"Seed":                               r.Seed != nil,
		"Priority":                           r.Priority != 0,
		"CacheSalt":                          r.CacheSalt != "",
		"Images":                             len(r.Images) > 0,
		"InputEmbeds":                        len(r.InputEmbeds) > 0,
		"LoRAID":                             r.LoRAID != "",
		"LogitProcessor":                     r.LogitProcessor != "",
		"HiddenStates":                       r.HiddenStates,
		"RepetitionPenalty":                  cmp.Or(r.RepetitionPenalty, 1) != 1,
		"TokenIDsLogprob":                    len(r.TokenIDsLogprob) > 0,
		"RequireReasoning":                   r.RequireReasoning,
		"StreamInterval":                     r.StreamInterval != 0,
		"CustomParams":                       len(r.CustomParams) > 0,
		"Extra.MmInputs":                     media != nil,
		"Extra.MmInputs without PixelValues": media != nil && media.PixelValues == nil,
		"Extra.DisaggregatedParams":          r.Extra.GetDisaggregatedParams() != nil,
		"Extra.DataParallelRank":             r.Extra != nil && r.Extra.DataParallelRank != nil,
		"Extra.LogMetrics":                   r.Extra.GetLogMetrics(),
		"Extra.Timestamp":                    r.Extra.GetTimestamp() != nil,
	}
}

func (d *dialect) unsupported(option, reason string) error {
	return &UnsupportedError{Option: option, Protocol: d.protocol, Reason: reason}
}

// allow refuses the first of the used options that d lacks.
func (d *dialect) allow(used map[string]bool) error {
	for _, option := range d.lacks {
		if used[option] {
			return d.unsupported(option, "the protocol cannot carry it, or its engine ignores it")
		}
	}
	return nil
}

func atMost[T int | float64](d *dialect, option string, value, limit T) error {
	if limit == 0 || value <= limit {
		return nil
	}
	return d.unsupported(option, fmt.Sprintf("its limit is %v, got %v", limit, value))
}

// adapt returns the request that means to this engine what r means to the caller. restore undoes
// its effect on the replies.
func (d *dialect) adapt(r Request) (*Request, error) {
	if d.protocol == SGLang {
		return &r, nil
	}
	if err := cmp.Or(
		d.allow(r.usedOptions()),
		atMost(d, "Temperature", r.temperature(), d.limits.temperature),
		atMost(d, "TopLogprobs", r.TopLogprobs, d.limits.topLogprobs),
		atMost(d, "Stop", len(r.Stop), d.limits.stops),
		atMost(d, "StopTokenIDs", len(r.StopTokenIDs), d.limits.stopTokenIDs),
	); err != nil {
		return nil, err
	}
	if r.temperature() < greedyBelow {
		r.Temperature = Ptr(0.0)
		if r.samples() > d.greedyUpTo {
			// The logprobs stay the same too: greedy reports them at temperature 1.
			r.Temperature, r.TopK = Ptr(1.0), 1
		}
	} else if low := d.limits.minTemperature; r.temperature() < low {
		return nil, d.unsupported("Temperature", fmt.Sprintf("it would raise %v to %v", r.temperature(), low))
	}
	switch limit := r.maxNewTokens(); {
	case limit == 0 && d.needsOneToken:
		r.MaxNewTokens = Ptr(1)
	case limit == UntilContextFull && d.needsTokenLimit:
		r.MaxNewTokens = Ptr(endlessTokens)
	}
	if d.chosenLeadsRows && r.TopLogprobs > 0 {
		// The chosen token may take the place of the last of the best.
		r.TopLogprobs = min(r.TopLogprobs+1, d.limits.topLogprobs)
	}
	return &r, nil
}

// restore makes u what the superset would have sent for r, the caller's own request.
func (d *dialect) restore(r *Request, u *update) {
	if d.needsOneToken && r.maxNewTokens() == 0 {
		u.tokenIDs, u.logprobs = nil, nil
		if end := u.ending; end != nil {
			u.ending = &ending{finishReason: end.finishReason}
			if end.finishReason == "stop" {
				u.ending.finishReason = "length"
			}
		}
	}
	if d.wholePrompt && r.logprobStart() < len(u.promptLogprobs) {
		u.promptLogprobs = u.promptLogprobs[r.logprobStart():]
	}
	if d.chosenLeadsRows {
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
