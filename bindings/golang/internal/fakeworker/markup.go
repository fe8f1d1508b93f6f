package fakeworker

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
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
		if len(r.ToolCalls) > 0 && wantsList(request) {
			after, hasText = "["+spellCalls(r.ToolCalls, listedCall, ", ")+"]", false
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

// wantsList reports whether the request forces calls by the schema of a list.
func wantsList(request *sglangpb.GenerateRequest) bool {
	var schema map[string]any
	return json.Unmarshal([]byte(request.GetSamplingParams().GetJsonSchema()), &schema) == nil && schema["type"] == "array"
}
