package chat

import (
	"cmp"
	"encoding/json"
	"fmt"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/forcing"
	"example.com/sglang-scheduler/bindings/golang/chat/internal/replies"
	"example.com/sglang-scheduler/bindings/golang/internal/serving"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// A ToolChoice is one of the constants below, or the name of the one tool to call, once.
type ToolChoice string

const (
	// ToolChoiceAuto lets the model decide. It is the default.
	ToolChoiceAuto ToolChoice = "auto"
	// ToolChoiceNone leaves the tools out of the prompt.
	ToolChoiceNone ToolChoice = "none"
	// ToolChoiceRequired constrains the reply to one or more calls.
	ToolChoiceRequired ToolChoice = "required"
)

// WithToolChoice says whether the model must call a tool. A forced call is constrained in the model's
// own format, after any thinking that the prompt opens. The objects in the schema of a tool with
// "strict": true then get only the keys that they list.
func WithToolChoice(choice ToolChoice) ReplyOption {
	return func(s *replySettings) { s.toolChoice = choice }
}

// forcedCalls returns nil if the choice forces none.
func (c ToolChoice) forcedCalls(tools []json.RawMessage, request scheduler.Request) (*forcing.Calls, error) {
	switch c {
	case "", ToolChoiceAuto, ToolChoiceNone:
		return nil, nil
	case ToolChoiceRequired:
		c = ""
	}
	if hasConstraint(request) {
		return nil, fmt.Errorf("%w: a forced call cannot be combined with another constraint", scheduler.ErrInvalidRequest)
	}
	calls, err := forcing.NewCalls(tools, string(c))
	if err != nil {
		return nil, fmt.Errorf("%w: WithToolChoice: %w", scheduler.ErrInvalidRequest, err)
	}
	return &calls, nil
}

// force sets the request's constraint in the form that server takes. isInvited says that the caller
// expects reasoning.
func force(server serving.Server, request *scheduler.Request, calls *forcing.Calls, choice replies.Choice, reading replies.Reading, isInvited bool) {
	if server.TakesTagFormats(server.Args) {
		request.StructuralTag, request.RequireReasoning = calls.StructuralTag(choice.Spelling(), forcing.Thinking{
			Markers: choice.Thoughts(), Opened: reading.OpenThought(), IsInvited: isInvited,
			IsDelayed: request.RequireReasoning, MayBeDelayed: server.MayDelayConstraint,
		})
	} else if reading.OpensThinking {
		request.RequireReasoning = true
	}
	if request.StructuralTag == "" {
		request.JSONSchema = calls.ListSchema()
	}
}

func hasConstraint(request scheduler.Request) bool {
	return cmp.Or(request.Regex, request.JSONSchema, request.EBNF, request.StructuralTag) != ""
}
