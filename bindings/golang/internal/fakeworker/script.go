package fakeworker

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	rpccode "google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
)

const (
	defaultMessage = "a scripted fault"
	maxRules       = 10_000
	maxDelayS      = 86_400
)

// A script decides which rule takes a call. The worker's lock guards it, since each call changes
// the rules' counts.
type script struct {
	rules     []*countedRule
	unhealthy bool
}

// A countedRule knows how many calls have met its conditions, and how many of them it won.
type countedRule struct {
	*adminpb.Rule
	met, won uint32
}

func newScript(rules []*adminpb.Rule) (s script, err error) {
	if len(rules) > maxRules {
		return s, fmt.Errorf("rules: a script may have at most %d rules", maxRules)
	}
	for i, rule := range rules {
		if err := checkRule(rule); err != nil {
			return s, fmt.Errorf("rules[%d]: %w", i, err)
		}
		s.rules = append(s.rules, &countedRule{Rule: rule})
		s.unhealthy = s.unhealthy || rule.Unhealthy && !hasCondition(rule)
	}
	return s, nil
}

// take returns the rule that wins and its place, or an empty rule and nil. Every rule counts the
// call towards its nth, whichever wins.
func (s *script) take(call *adminpb.Call) (winner *adminpb.Rule, place *uint32) {
	winner = &adminpb.Rule{}
	for i, rule := range s.rules {
		if !matches(rule.Rule, call) || proto.Equal(rule.Rule, &adminpb.Rule{Unhealthy: true}) {
			continue
		}
		rule.met++
		if place != nil || rule.Nth != nil && rule.met != *rule.Nth || rule.Times != nil && rule.won >= *rule.Times {
			continue
		}
		rule.won++
		winner, place = rule.Rule, proto.Uint32(uint32(i))
		s.unhealthy = s.unhealthy || rule.Unhealthy
	}
	return winner, place
}

func matches(r *adminpb.Rule, call *adminpb.Call) bool {
	return (call.Rpc == "Generate" || len(r.Outputs) == 0) &&
		(r.RequestId == nil || *r.RequestId == call.RequestId) &&
		(r.Prompt == nil || *r.Prompt == call.Prompt) &&
		strings.HasPrefix(call.Prompt, r.GetPromptPrefix()) &&
		strings.Contains(call.Prompt, r.GetPromptContains()) &&
		slices.Equal(call.PromptIds[:min(len(call.PromptIds), len(r.PromptIdsPrefix))], r.PromptIdsPrefix)
}

// hasCondition leaves out times, which cannot keep a rule from the first call.
func hasCondition(r *adminpb.Rule) bool {
	return countTrue(r.RequestId != nil, r.Prompt != nil, r.PromptPrefix != nil, r.PromptContains != nil,
		len(r.PromptIdsPrefix) > 0, r.Nth != nil) > 0
}

func checkRule(r *adminpb.Rule) error {
	isDelay := func(seconds float64) bool { return seconds >= 0 && seconds <= maxDelayS }
	switch {
	case r.Nth != nil && *r.Nth == 0:
		return errors.New("nth must be at least 1")
	case r.Times != nil && *r.Times == 0:
		return errors.New("times must be at least 1")
	case !isDelay(r.DelayS):
		return fmt.Errorf("delay_s must be from 0 to %d, got %v", maxDelayS, r.DelayS)
	case !isDelay(r.ChunkDelayS):
		return fmt.Errorf("chunk_delay_s must be from 0 to %d, got %v", maxDelayS, r.ChunkDelayS)
	case r.Status != nil && rpccode.Code_value[*r.Status] == 0:
		return fmt.Errorf("status must name a gRPC failure, such as UNAVAILABLE, got %q", *r.Status)
	case r.Error != nil && (*r.Error < 400 || *r.Error > 599):
		return fmt.Errorf("error must be from 400 to 599, got %d", *r.Error)
	case countTrue(r.Status != nil, r.Error != nil, r.CutAfterTokens != nil, r.DropAfterTokens != nil) > 1:
		return errors.New("status, error, cut_after_tokens and drop_after_tokens exclude each other")
	case r.Status == nil && r.Error == nil && (r.GetMessage() != "" || r.FailAfterTokens > 0):
		return errors.New("message or fail_after_tokens needs status or error")
	}
	for _, output := range r.Outputs {
		if isText(output) != isText(r.Outputs[0]) {
			return errors.New("outputs must all have text, or all have tokens")
		}
		if ids := output.GetTokens().GetIds(); !isText(output) && (len(ids) == 0 || slices.Max(ids) >= vocabSize) {
			return fmt.Errorf("tokens must be one or more ids below %d, got %v", vocabSize, ids)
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
