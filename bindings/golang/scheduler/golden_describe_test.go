package scheduler_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"regexp"
	"strings"
	"testing"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

type object = map[string]any

// canonical returns value as JSON with sorted keys, and without null or empty members.
func canonical(t *testing.T, value any) string {
	text, err := json.Marshal(value)
	check(t, err)
	var decoded any
	check(t, json.Unmarshal(text, &decoded))
	text, err = json.Marshal(prune(decoded))
	check(t, err)
	return string(text)
}

func prune(value any) any {
	switch value := value.(type) {
	case []any:
		return each(value, prune)
	case object:
		for key, member := range value {
			if list, isList := member.([]any); member == nil || member == "" || isList && len(list) == 0 {
				delete(value, key)
			} else {
				value[key] = prune(member)
			}
		}
	}
	return value
}

func each[T any](items []T, describe func(T) any) (described []any) {
	for _, item := range items {
		described = append(described, describe(item))
	}
	return described
}

func describeLogprob(value float64) any {
	if math.IsInf(value, -1) {
		return "-Infinity"
	}
	return value
}

func describeRow(row []scheduler.Candidate) []any {
	return each(row, func(c scheduler.Candidate) any { return []any{c.TokenID, describeLogprob(c.Logprob)} })
}

func describeEvent(event scheduler.Event) (described []any) {
	if len(event.TokenIDs) > 0 || event.Completion == nil {
		described = append(described, []any{event.Index, event.TokenIDs})
	}
	if event.Completion != nil {
		described = append(described, []any{event.Index, event.Completion.FinishReason})
	}
	return described
}

func describeCompletion(sample scheduler.Completion) any {
	described := object{
		"token_ids": sample.TokenIDs, "text": sample.Text, "finish_reason": sample.FinishReason, "matched_stop": sample.MatchedStop,
		"next_token_logprobs": describeRow(sample.NextTokenLogprobs), "hidden_states": sample.HiddenStates,
		"routed_experts": sample.RoutedExperts,
		"logprobs": each(sample.Logprobs, func(token scheduler.TokenLogprob) any {
			return object{
				"token_id": token.TokenID, "logprob": describeLogprob(token.Logprob),
				"top": describeRow(token.Top), "requested": describeRow(token.Requested),
			}
		}),
	}
	if sample.MatchedTokenID != nil {
		described["matched_stop"] = sample.MatchedTokenID
	}
	if sample.ReasoningTokens != 0 {
		described["reasoning_tokens"] = sample.ReasoningTokens
	}
	return described
}

func describeResult(result *scheduler.Result) object {
	if result == nil {
		return nil
	}
	return object{
		"completions": each(result.Completions, describeCompletion),
		"prompt_logprobs": each(result.PromptLogprobs, func(token scheduler.PromptLogprob) any {
			described := object{"token_id": token.TokenID, "top": describeRow(token.Top)}
			if token.Logprob != nil {
				described["logprob"] = describeLogprob(*token.Logprob)
			}
			return described
		}),
		"usage": object{
			"prompt_tokens": result.Usage.PromptTokens, "cached_tokens": result.Usage.CachedTokens,
			"completion_tokens": result.Usage.CompletionTokens,
		},
	}
}

// Hashes are text, because JSON's numbers hold only 53 bits.
func describeChange(event scheduler.KVEvent) any {
	switch event := event.(type) {
	case scheduler.BlockStored:
		described := object{"stored": fmt.Sprint(event.Hash), "token_ids": event.TokenIDs}
		if event.ParentHash != nil {
			described["parent"] = fmt.Sprint(*event.ParentHash)
		}
		return described
	case scheduler.BlockRemoved:
		return object{"removed": fmt.Sprint(event.Hash)}
	}
	return "cleared"
}

func describeError(err error) object {
	var server *scheduler.ServerError
	var incomplete *scheduler.IncompleteStreamError
	var unsupported *scheduler.UnsupportedError
	switch {
	// A missing RPC is both kinds of error. Python names it by its status only on our own protocol.
	case errors.As(err, &unsupported) && unsupported.Protocol != scheduler.SGLang:
		return object{"kind": "unsupported"}
	case errors.As(err, &server):
		code := strings.ToUpper(regexp.MustCompile(`\B[A-Z]`).ReplaceAllString(server.Code.String(), "_$0"))
		described := object{"kind": "server", "code": code, "message": server.Message}
		if tooLong := (*scheduler.ContextLengthError)(nil); errors.As(err, &tooLong) {
			described["kind"], described["prompt_tokens"], described["limit"] = "context_length", tooLong.PromptTokens, tooLong.Limit
		}
		return described
	case errors.As(err, &incomplete):
		return object{"kind": "incomplete", "partial": describeResult(incomplete.Partial)}
	case errors.As(err, new(*scheduler.ProtocolError)):
		return object{"kind": "protocol"}
	case errors.Is(err, errors.ErrUnsupported):
		return object{"kind": "unsupported"}
	}
	return object{"kind": err.Error()}
}
