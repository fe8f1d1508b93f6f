package fakeworker

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"

	rpccode "google.golang.org/genproto/googleapis/rpc/code"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
)

// These are the real server's limits.
const (
	maxDelayS       = 86_400
	maxPatternBytes = 4096
	minLogprob      = -10_000
	maxComponent    = 3.4e38
	maxLoad         = 1_000_000_000
)

// checkRule returns an error that begins with the key at fault, or names it early.
func checkRule(r *adminpb.Rule) error {
	return cmp.Or(checkConditions(r), checkFaults(r), checkOutputs(r), checkMarkup(r), checkNumbers(r), checkLoad(r.Load))
}

func checkConditions(r *adminpb.Rule) error {
	switch {
	case r.Nth != nil && *r.Nth == 0:
		return errors.New("nth must be at least 1")
	case r.Times != nil && *r.Times == 0:
		return errors.New("times must be at least 1")
	case r.Seed != 0 && r.Probability == nil:
		return errors.New("seed needs probability")
	case len(r.GetPromptRegex()) > maxPatternBytes:
		return fmt.Errorf("prompt_regex may have at most %d bytes, got %d", maxPatternBytes, len(r.GetPromptRegex()))
	}
	if _, err := regexp.Compile(r.GetPromptRegex()); err != nil {
		return fmt.Errorf("prompt_regex is not a pattern in RE2's syntax: %.200s", err)
	}
	return within("probability", 0, 1, r.GetProbability())
}

func checkFaults(r *adminpb.Rule) error {
	switch {
	case r.Status != nil && rpccode.Code_value[*r.Status] == 0:
		return fmt.Errorf("status must name a gRPC failure, such as UNAVAILABLE, got %q", *r.Status)
	case r.Error != nil && (*r.Error < 400 || *r.Error > 599):
		return fmt.Errorf("error must be from 400 to 599, got %d", *r.Error)
	case countTrue(r.Status != nil, r.Error != nil, r.CutAfterTokens != nil, r.DropAfterTokens != nil) > 1:
		return errors.New("status, error, cut_after_tokens and drop_after_tokens exclude each other")
	case r.Status == nil && r.Error == nil && (r.GetMessage() != "" || r.FailAfterTokens > 0):
		return errors.New("message or fail_after_tokens needs status or error")
	}
	return cmp.Or(within("delay_s", 0, maxDelayS, r.DelayS), within("chunk_delay_s", 0, maxDelayS, r.ChunkDelayS))
}

func checkOutputs(r *adminpb.Rule) error {
	for _, output := range r.Outputs {
		if isText(output) != isText(r.Outputs[0]) {
			return errors.New("outputs must all have text, or all have tokens")
		}
		if ids := output.GetTokens().GetIds(); !isText(output) && (len(ids) == 0 || slices.Max(ids) >= vocabSize) {
			return fmt.Errorf("tokens must be one or more ids below %d, got %v", vocabSize, ids)
		}
	}
	switch key := generateKey(r); {
	case key == "tokens" && r.Reasoning != nil:
		return errors.New("tokens and reasoning exclude each other")
	case key == "tokens" && len(r.ToolCalls) > 0:
		return errors.New("tokens and tool_calls exclude each other")
	case key != "" && len(r.Embedding) > 0:
		return fmt.Errorf("embedding and %s exclude each other", key)
	}
	return nil
}

func checkNumbers(r *adminpb.Rule) error {
	for _, sample := range r.Logprobs {
		if len(sample.GetValues()) == 0 {
			return errors.New("logprobs must not be empty")
		}
		if err := within("logprobs", minLogprob, 0, sample.Values...); err != nil {
			return err
		}
	}
	return within("embedding", -maxComponent, maxComponent, r.Embedding...)
}

func checkLoad(l *adminpb.ReportedLoad) error {
	if l != nil && countTrue(l.Running != nil, l.Waiting != nil, l.WaitingTokens != nil, l.TokenUsage != nil, l.TokensPerS != nil) == 0 {
		return errors.New("load must set running, waiting, waiting_tokens, token_usage or tokens_per_s")
	}
	return cmp.Or(
		within("load running", 0, maxLoad, float64(l.GetRunning())),
		within("load waiting", 0, maxLoad, float64(l.GetWaiting())),
		within("load waiting_tokens", 0, maxLoad, float64(l.GetWaitingTokens())),
		within("load token_usage", 0, 1, l.GetTokenUsage()),
		within("load tokens_per_s", 0, maxLoad, l.GetTokensPerS()),
	)
}

func within(key string, low, high float64, values ...float64) error {
	for _, value := range values {
		// The test is phrased so that NaN fails it too.
		if !(value >= low && value <= high) {
			return fmt.Errorf("%s must be from %.10g to %.10g, got %.10g", key, low, high, value)
		}
	}
	return nil
}

func isText(output *adminpb.Output) bool {
	_, ok := output.Content.(*adminpb.Output_Text)
	return ok
}

func countTrue(facts ...bool) (count int) {
	for _, fact := range facts {
		if fact {
			count++
		}
	}
	return count
}
