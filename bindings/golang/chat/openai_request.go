package chat

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// These are OpenAI's own limits.
const (
	maxChoices     = 128
	maxTopLogprobs = 20
	maxPenalty     = 2
)

// An OpenAIRequest is a parsed call to OpenAI's /v1/chat/completions. It holds the arguments for
// [Client.StreamReply], and how the caller wants the reply sent.
type OpenAIRequest struct {
	// Model is the name that the caller asked for, which the service should check.
	Model string
	// Conversation is as the caller wrote it. See [Conversation.Escape].
	Conversation Conversation
	// Options holds the sampling settings. As at OpenAI, the default length is [scheduler.UntilContextFull].
	Options scheduler.Request
	// ToolChoice says whether the model must call a tool. Pass it to [WithToolChoice].
	ToolChoice ToolChoice
	// Stream says that the caller wants the reply in chunks.
	Stream bool
	// IncludeUsage says that the caller wants a last chunk with the token counts.
	IncludeUsage bool
}

// ParseOpenAIRequest reads the JSON body of a call to OpenAI's /v1/chat/completions. A field that it cannot
// honour is refused by name, in an error that wraps [scheduler.ErrInvalidRequest].
//
// Images must be data URLs, so that no caller can make a worker fetch anything. Beyond OpenAI's fields
// it takes "chat_template_kwargs" with values of true or false, such as "enable_thinking".
func ParseOpenAIRequest(body []byte) (*OpenAIRequest, error) {
	var given requestBody
	request := new(OpenAIRequest)
	err := decodeKnown(body, &given)
	if err == nil {
		err = cmp.Or(given.check(), given.readConversation(request), given.readOptions(request))
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", scheduler.ErrInvalidRequest, err)
	}
	request.Model, request.Stream, request.IncludeUsage = given.Model, given.Stream, given.StreamOptions.IncludeUsage
	request.ToolChoice = cmp.Or(given.ToolChoice, ToolChoiceAuto)
	return request, nil
}

type requestBody struct {
	Model              string            `json:"model"`
	Messages           []json.RawMessage `json:"messages"`
	ChatTemplateKwargs map[string]*bool  `json:"chat_template_kwargs"`

	Tools             []json.RawMessage `json:"tools"`
	ToolChoice        ToolChoice        `json:"tool_choice"`
	ParallelToolCalls *bool             `json:"parallel_tool_calls"`
	ResponseFormat    *responseFormat   `json:"response_format"`

	N                   *int               `json:"n"`
	MaxTokens           *int32             `json:"max_tokens"`
	MaxCompletionTokens *int32             `json:"max_completion_tokens"`
	Temperature         *float64           `json:"temperature"`
	TopP                *float64           `json:"top_p"`
	FrequencyPenalty    float64            `json:"frequency_penalty"`
	PresencePenalty     float64            `json:"presence_penalty"`
	LogitBias           map[uint32]float64 `json:"logit_bias"`
	Seed                *int               `json:"seed"`
	Stop                Strings            `json:"stop"`
	Logprobs            bool               `json:"logprobs"`
	TopLogprobs         int                `json:"top_logprobs"`

	Stream        bool `json:"stream"`
	StreamOptions struct {
		IncludeUsage bool `json:"include_usage"`
	} `json:"stream_options"`
}

type responseFormat struct {
	Type       string `json:"type"`
	JSONSchema struct {
		// The model sees neither of these labels, and a schema is always enforced.
		Name        string           `json:"name"`
		Description string           `json:"description"`
		Strict      bool             `json:"strict"`
		Schema      *json.RawMessage `json:"schema"`
	} `json:"json_schema"`
}

// decodeKnown is json.Unmarshal, but refuses a field that value lacks.
func decodeKnown(data []byte, value any) error {
	if !json.Valid(data) {
		return errors.New("the body is not JSON")
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	return inJSONTerms(decoder.Decode(value), "the body")
}

// inJSONTerms rewords a mismatch of types, which would otherwise name Go's. The value was called whole.
func inJSONTerms(err error, whole string) error {
	if mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		field := strings.TrimPrefix(mismatch.Field, "messageFields.")
		return fmt.Errorf("%s cannot hold this %.80s", cmp.Or(field, whole), mismatch.Value)
	}
	return err
}

// check refuses what OpenAI does, and the values that a scheduler.Request would take for unset or
// would refuse under Go's names.
func (b *requestBody) check() error {
	switch limit := cmp.Or(b.MaxCompletionTokens, b.MaxTokens); {
	case b.N != nil && (*b.N < 1 || *b.N > maxChoices):
		return fmt.Errorf("n must be from 1 to %d, got %d", maxChoices, *b.N)
	case b.MaxTokens != nil && *b.MaxTokens != *limit:
		return errors.New("max_tokens and max_completion_tokens differ")
	case limit != nil && *limit < 1:
		return fmt.Errorf("max_tokens or max_completion_tokens must be at least 1, got %d", *limit)
	case b.TopP != nil && (float32(*b.TopP) <= 0 || *b.TopP > 1):
		return fmt.Errorf("top_p must be above 0 and at most 1, got %v", *b.TopP)
	case b.Temperature != nil && (*b.Temperature < 0 || *b.Temperature > math.MaxFloat32):
		return fmt.Errorf("temperature must be from 0 to %.1e, got %v", math.MaxFloat32, *b.Temperature)
	case math.Abs(b.FrequencyPenalty) > maxPenalty:
		return fmt.Errorf("frequency_penalty must be from %d to %d, got %v", -maxPenalty, maxPenalty, b.FrequencyPenalty)
	case math.Abs(b.PresencePenalty) > maxPenalty:
		return fmt.Errorf("presence_penalty must be from %d to %d, got %v", -maxPenalty, maxPenalty, b.PresencePenalty)
	case b.Seed != nil && (*b.Seed < 0 || *b.Seed > math.MaxInt32):
		return fmt.Errorf("seed must be from 0 to %d, got %d", math.MaxInt32, *b.Seed)
	case slices.Contains(b.Stop, ""):
		return errors.New("stop cannot hold null or an empty string")
	case b.TopLogprobs < 0 || b.TopLogprobs > maxTopLogprobs:
		return fmt.Errorf("top_logprobs must be from 0 to %d, got %d", maxTopLogprobs, b.TopLogprobs)
	case b.TopLogprobs > 0 && !b.Logprobs:
		return errors.New("top_logprobs needs logprobs")
	case len(b.Tools) == 0 && !slices.Contains([]ToolChoice{"", ToolChoiceAuto, ToolChoiceNone}, b.ToolChoice):
		return errors.New("tool_choice cannot force a call without tools")
	case b.ParallelToolCalls != nil && !*b.ParallelToolCalls:
		return errors.New("parallel_tool_calls cannot be false, but a tool_choice that names a function gives one call")
	}
	for id, bias := range b.LogitBias {
		if bias > math.MaxFloat32 {
			return fmt.Errorf("logit_bias of %d must be at most %.1e, got %v", id, math.MaxFloat32, bias)
		}
	}
	return nil
}

func (b *requestBody) readConversation(request *OpenAIRequest) error {
	conversation := &request.Conversation
	conversation.Tools, conversation.Variables = b.Tools, map[string]any{}
	for name, value := range b.ChatTemplateKwargs {
		if name == "messages" || name == "tools" {
			return fmt.Errorf("chat_template_kwargs cannot set %s, which is a field of its own", name)
		}
		if value != nil {
			conversation.Variables[name] = *value
		}
	}
	for i, data := range b.Tools {
		var tool struct{ Function struct{ Name string } }
		if json.Unmarshal(data, &tool) != nil || tool.Function.Name == "" {
			return fmt.Errorf("tools[%d] must be an object that holds a function with a name", i)
		}
	}
	for i, data := range b.Messages {
		message, err := parseMessage(data)
		if err != nil {
			return fmt.Errorf("in messages[%d]: %w", i, err)
		}
		conversation.Messages = append(conversation.Messages, message)
	}
	return conversation.check()
}

var (
	roles = []string{"system", "developer", "user", "assistant", "tool"}
	// OpenAI's clients hand back "parsed" and "annotations" with a reply. Both only restate its content.
	messageKeys = []string{"role", "content", "reasoning_content", "name", "tool_call_id", "tool_calls", "parsed", "annotations"}
)

func parseMessage(data []byte) (message Message, err error) {
	var fields map[string]json.RawMessage
	if json.Unmarshal(data, &fields) != nil {
		return message, errors.New("it is not an object")
	}
	for _, key := range slices.Sorted(maps.Keys(fields)) {
		if !slices.Contains(messageKeys, key) && string(fields[key]) != "null" {
			return message, fmt.Errorf("unknown field %.80q", key)
		}
	}
	if err := json.Unmarshal(data, &message); err != nil {
		return message, inJSONTerms(err, "it")
	}
	if !slices.Contains(roles, message.Role) {
		return message, fmt.Errorf("role must be one of %s, got %.80q", strings.Join(roles, ", "), message.Role)
	}
	// A template would write "None" for it, or fail.
	if content := string(fields["content"]); message.Role != "assistant" && (content == "" || content == "null") {
		return message, fmt.Errorf("content is missing, and the role %s needs it", message.Role)
	}
	for _, part := range message.Parts {
		if part.Image != nil && !strings.HasPrefix(part.Image.URL, "data:") {
			return message, errors.New("an image_url must be a data URL")
		}
	}
	return message, nil
}

func (b *requestBody) readOptions(request *OpenAIRequest) error {
	options := &request.Options
	*options = scheduler.Request{
		MaxNewTokens: new(scheduler.UntilContextFull), Temperature: b.Temperature, Seed: b.Seed, Stop: b.Stop,
		FrequencyPenalty: b.FrequencyPenalty, PresencePenalty: b.PresencePenalty, LogitBias: b.LogitBias,
		Logprobs: b.Logprobs, TopLogprobs: b.TopLogprobs,
	}
	if b.N != nil {
		options.N = *b.N
	}
	if b.TopP != nil {
		options.TopP = *b.TopP
	}
	if limit := cmp.Or(b.MaxCompletionTokens, b.MaxTokens); limit != nil {
		options.MaxNewTokens = new(int(*limit))
	}
	switch format := b.ResponseFormat; {
	case format == nil || format.Type == "text":
	case format.Type == "json_object":
		options.JSONSchema = `{"type": "object"}`
	case format.Type == "json_schema" && format.JSONSchema.Schema != nil:
		options.JSONSchema = string(*format.JSONSchema.Schema)
	default:
		return errors.New("response_format must be text, json_object, or json_schema with a schema")
	}
	return nil
}
