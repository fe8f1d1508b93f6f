package fakeworker

import (
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
)

const (
	defaultMessage = "a scripted fault"
	maxRules       = 10_000
)

// A script decides which rule takes a call. The worker's lock guards it, since each call changes
// the rules' counts.
type script struct {
	rules     []*countedRule
	unhealthy bool
	// load is nil while the worker reports its true load.
	load *adminpb.ReportedLoad
}

// A countedRule knows how many calls have met its conditions, and how many of them it won.
type countedRule struct {
	*adminpb.Rule
	place    int
	pattern  *regexp.Regexp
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
		s.rules = append(s.rules, &countedRule{Rule: rule, place: i, pattern: regexp.MustCompile(rule.GetPromptRegex())})
	}
	// The first rule's load must be the one that stays.
	for _, rule := range slices.Backward(rules) {
		if !hasCondition(rule) {
			s.reportAs(rule)
		}
	}
	return s, nil
}

// take returns the rule that wins and its place, or an empty rule and nil. Every rule counts the
// call towards its nth, whichever wins.
func (s *script) take(call *adminpb.Call) (winner *adminpb.Rule, place *uint32) {
	winner = &adminpb.Rule{}
	for _, rule := range s.rules {
		if !rule.matches(call) || onlyReports(rule.Rule) {
			continue
		}
		rule.met++
		if place == nil && rule.isDue() {
			rule.won++
			winner, place = rule.Rule, proto.Uint32(uint32(rule.place))
			s.reportAs(winner)
		}
	}
	return winner, place
}

// reportAs makes health checks and load reports follow the rule.
func (s *script) reportAs(r *adminpb.Rule) {
	s.unhealthy = s.unhealthy || r.Unhealthy
	if r.Load != nil {
		s.load = r.Load
	}
}

func (r *countedRule) matches(call *adminpb.Call) bool {
	return (call.Rpc == "Generate" || generateKey(r.Rule) == "") &&
		(call.Rpc == "Embed" || len(r.Embedding) == 0) &&
		(r.RequestId == nil || *r.RequestId == call.RequestId) &&
		(r.Prompt == nil || *r.Prompt == call.Prompt) &&
		strings.HasPrefix(call.Prompt, r.GetPromptPrefix()) &&
		strings.Contains(call.Prompt, r.GetPromptContains()) &&
		slices.Equal(call.PromptIds[:min(len(call.PromptIds), len(r.PromptIdsPrefix))], r.PromptIdsPrefix) &&
		r.pattern.MatchString(call.Prompt)
}

func (r *countedRule) isDue() bool {
	return (r.Nth == nil || r.met == *r.Nth) &&
		(r.Times == nil || r.won < *r.Times) &&
		(r.Probability == nil || r.draw() < *r.Probability)
}

// draw is the hash that the schema prescribes, so that every server picks the same calls.
func (r *countedRule) draw() float64 {
	digest := sha256.Sum256(fmt.Appendf(nil, "%d:%d:%d", r.Seed, r.place, r.met))
	return float64(binary.BigEndian.Uint64(digest[:])>>11) / (1 << 53)
}

// hasCondition leaves out times, which cannot keep a rule from the first call.
func hasCondition(r *adminpb.Rule) bool {
	return countTrue(r.RequestId != nil, r.Prompt != nil, r.PromptPrefix != nil, r.PromptContains != nil,
		r.PromptRegex != nil, len(r.PromptIdsPrefix) > 0, r.Nth != nil, r.Probability != nil) > 0
}

// onlyReports is true of a rule that sets health or load and nothing else, and so takes no call.
func onlyReports(r *adminpb.Rule) bool {
	return (r.Unhealthy || r.Load != nil) && proto.Equal(r, &adminpb.Rule{Unhealthy: r.Unhealthy, Load: r.Load})
}

// generateKey names the first of the rule's keys that only a Generate call can follow, if it has one.
func generateKey(r *adminpb.Rule) string {
	switch {
	case len(r.Outputs) > 0 && isText(r.Outputs[0]):
		return "text"
	case len(r.Outputs) > 0:
		return "tokens"
	case r.Reasoning != nil:
		return "reasoning"
	case len(r.ToolCalls) > 0:
		return "tool_calls"
	case len(r.Logprobs) > 0:
		return "logprobs"
	}
	return ""
}
