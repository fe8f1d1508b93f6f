package chat

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"time"

	"github.com/google/jsonschema-go/jsonschema"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// ErrCutShort is the error of [ReplyAs] for a reply that ended before its JSON did, as at the token
// limit.
var ErrCutShort = errors.New("chat: the reply ended before its JSON did")

// These types decode from less than the library's schemas for them allow.
var typeSchemas = map[reflect.Type]*jsonschema.Schema{
	reflect.TypeFor[time.Time]():       {Type: "string", Format: "date-time"},
	reflect.TypeFor[json.RawMessage](): {},
}

// ReplyAs is [Client.Reply] for one sample whose text is a T in JSON, which it decodes.
//
// A struct gets only its own fields, and all that are not omitempty or omitzero. The model does not
// see the schema, so say in the conversation what you want. The Result is also there if the error
// is from decoding, or is [ErrCutShort].
func ReplyAs[T any](ctx context.Context, c *Client, conversation Conversation, request scheduler.Request, options ...ReplyOption) (value T, result *Result, err error) {
	if request.N > 1 || hasConstraint(request) || len(conversation.Tools) > 0 {
		return value, nil, fmt.Errorf("%w: ReplyAs cannot be combined with N above 1, a constraint or Tools", scheduler.ErrInvalidRequest)
	}
	schema, err := jsonschema.For[T](&jsonschema.ForOptions{TypeSchemas: typeSchemas})
	if err != nil {
		return value, nil, fmt.Errorf("%w: the type has no JSON Schema: %v", scheduler.ErrInvalidRequest, err)
	}
	text, err := json.Marshal(schema)
	if err != nil {
		return value, nil, fmt.Errorf("chat: %w", err)
	}
	if request.JSONSchema = string(text); request.JSONSchema == "true" {
		request.JSONSchema = "{}" // The engines take only an object.
	}
	if result, err = c.Reply(ctx, conversation, request, options...); err != nil {
		return value, result, err
	}
	reply := result.Completions[0]
	if reply.FinishReason != "stop" || reply.MatchedStop != "" {
		return value, result, ErrCutShort
	}
	if err := json.Unmarshal([]byte(reply.Text), &value); err != nil {
		return value, result, fmt.Errorf("chat: cannot decode the reply: %w", err)
	}
	return value, result, nil
}
