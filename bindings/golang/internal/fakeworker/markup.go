package fakeworker

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

// This is the markup of the format "hermes", which the model tiny has.
const (
	thoughtOpener = "<think>"
	thoughtCloser = "</think>"
	markedCall    = "<tool_call>\n{\"name\": \"%s\", \"arguments\": %s}\n</tool_call>"
	listedCall    = `{"name": "%s", "parameters": %s}`
)

var toolName = regexp.MustCompile(`^[\w.-]{1,128}$`)

func hasMarkup(r *adminpb.Rule) bool { return r.Reasoning != nil || len(r.ToolCalls) > 0 }

func checkMarkup(r *adminpb.Rule) error {
	if strings.Contains(r.GetReasoning(), thoughtCloser) {
		return errors.New("reasoning would not be read back, since it holds " + thoughtCloser)
	}
	for _, call := range r.ToolCalls {
		if !toolName.MatchString(call.GetName()) {
			return fmt.Errorf(`tool_calls must have names of 1 to 128 ASCII letters, digits, "_", "-" and ".", got %.80q`, call.GetName())
		}
		if _, err := spellArguments(call.ArgumentsJson); err != nil {
			return fmt.Errorf("tool_calls has bad arguments for %s: %w", call.Name, err)
		}
	}
	return nil
}

// dictatedOutputs returns the tokens that the rule gives each sample, or nil if it leaves them open.
func dictatedOutputs(r *adminpb.Rule, request *sglangpb.GenerateRequest) (outputs [][]uint32) {
	given, before, after, hasText := r.Outputs, "", "", true
	if hasMarkup(r) {
		before, after = thought(r, request), spellCalls(r.ToolCalls, markedCall, "\n")
		if forced := forcedCalls(r.ToolCalls, request); forced != "" {
			after, hasText = forced, false
		}
		if len(given) == 0 || !hasText {
			given = []*adminpb.Output{{}}
		}
	}
	for _, output := range given[:min(len(given), sampleCount(request))] {
		ids := output.GetTokens().GetIds()
		if ids == nil {
			ids = append(encode(before+output.GetText()+after), eosID)
		}
		outputs = append(outputs, ids)
	}
	return outputs
}

// thought closes a thought that the prompt has opened or the request requires, even with nothing in it.
func thought(r *adminpb.Rule, request *sglangpb.GenerateRequest) string {
	switch prompt := decode(request.Tokenized.InputIds); {
	case strings.HasSuffix(strings.TrimRightFunc(prompt, unicode.IsSpace), thoughtOpener):
		return r.GetReasoning() + thoughtCloser
	case r.Reasoning != nil || request.RequireReasoning:
		return thoughtOpener + r.GetReasoning() + thoughtCloser
	}
	return ""
}

func spellCalls(calls []*adminpb.ToolCall, format, separator string) string {
	var spelt []string
	for _, call := range calls {
		arguments, _ := spellArguments(call.ArgumentsJson) // The rule has been checked.
		spelt = append(spelt, fmt.Sprintf(format, call.Name, arguments))
	}
	return strings.Join(spelt, separator)
}

// forcedCalls spells the calls as plain JSON if the request forces them, which gateways do with the
// schema of a list, or of the named tool's arguments. Any other schema is a format for text.
func forcedCalls(calls []*adminpb.ToolCall, request *sglangpb.GenerateRequest) string {
	var schema map[string]any
	if len(calls) == 0 || json.Unmarshal([]byte(request.GetSamplingParams().GetJsonSchema()), &schema) != nil {
		return ""
	}
	if schema["type"] == "array" {
		return "[" + spellCalls(calls, listedCall, ", ") + "]"
	}
	if arguments, _ := spellArguments(calls[0].ArgumentsJson); len(calls) == 1 && fits(arguments, schema) {
		return arguments
	}
	return ""
}

// fits reports whether the arguments have only the schema's properties, and all that it requires.
func fits(arguments string, schema map[string]any) bool {
	var given map[string]json.RawMessage
	known, ok := schema["properties"].(map[string]any)
	if !ok || json.Unmarshal([]byte(arguments), &given) != nil {
		return false
	}
	for key := range given {
		if _, ok := known[key]; !ok {
			return false
		}
	}
	required, _ := schema["required"].([]any)
	return !slices.ContainsFunc(required, func(key any) bool { return given[fmt.Sprint(key)] == nil })
}
