package main

import (
	"encoding/json"
	"fmt"
	"io"
	"math"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

func printEvent(out io.Writer, event scheduler.Event) {
	for _, token := range event.Logprobs {
		fmt.Fprintf(out, "sample %d  token %6d  logprob %7.3f  top", event.Index, token.TokenID, token.Logprob)
		for _, candidate := range token.Top {
			fmt.Fprintf(out, " %d (%.3f)", candidate.TokenID, candidate.Logprob)
		}
		fmt.Fprintln(out)
	}
}

func printSummary(out io.Writer, result *scheduler.Result) {
	fmt.Fprintln(out)
	for _, sample := range result.Completions {
		var total float64
		for _, token := range sample.Logprobs {
			total += token.Logprob
		}
		fmt.Fprintf(out, "sample %d: %v, logprob %.3f, finish reason %q\n",
			sample.Index, sample.TokenIDs, total, sample.FinishReason)
	}
	usage := result.Usage
	fmt.Fprintf(out, "%d prompt tokens (%d cached), %d completion tokens\n",
		usage.PromptTokens, usage.CachedTokens, usage.CompletionTokens)
}

type object = map[string]any

// printJSON uses the names of the Python client's GenerateResult.
func printJSON(out io.Writer, result *scheduler.Result) error {
	return json.NewEncoder(out).Encode(object{
		"request_id":  result.RequestID,
		"completions": each(result.Completions, completionJSON),
		"prompt_logprobs": each(result.PromptLogprobs, func(token scheduler.PromptLogprob) any {
			return logprobJSON(token.TokenID, token.Logprob, token.Top)
		}),
		"usage": object{
			"prompt_tokens":     result.Usage.PromptTokens,
			"cached_tokens":     result.Usage.CachedTokens,
			"completion_tokens": result.Usage.CompletionTokens,
		},
	})
}

func completionJSON(sample scheduler.Completion) any {
	var matched any = sample.MatchedTokenID
	if sample.MatchedStop != "" {
		matched = sample.MatchedStop
	}
	return object{
		"index":         sample.Index,
		"token_ids":     append([]uint32{}, sample.TokenIDs...),
		"finish_reason": sample.FinishReason,
		"matched_stop":  matched,
		"logprobs": each(sample.Logprobs, func(token scheduler.TokenLogprob) any {
			return logprobJSON(token.TokenID, &token.Logprob, token.Top)
		}),
	}
}

func logprobJSON(id uint32, logprob *float64, top []scheduler.Candidate) any {
	return object{
		"token_id": id,
		"logprob":  finite(logprob),
		"top": each(top, func(candidate scheduler.Candidate) any {
			return []any{candidate.TokenID, finite(&candidate.Logprob)}
		}),
	}
}

// finite turns -Inf, which JSON lacks, into null.
func finite(logprob *float64) *float64 {
	if logprob == nil || math.IsInf(*logprob, 0) || math.IsNaN(*logprob) {
		return nil
	}
	return logprob
}

func each[T any](items []T, convert func(T) any) []any {
	converted := make([]any, len(items))
	for i, item := range items {
		converted[i] = convert(item)
	}
	return converted
}
