package chat_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"reflect"
	"strings"
	"testing"

	"example.com/sglang-scheduler/bindings/golang/chat"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/schedulertest"
	"example.com/sglang-scheduler/bindings/golang/text"
)

func ExampleParseOpenAIRequest() {
	request, err := chat.ParseOpenAIRequest([]byte(`{"messages": [{"role": "user", "content": "Hi"}], "stop": "."}`))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(request.Conversation.Messages[0].Content, request.Options.Stop)

	_, err = chat.ParseOpenAIRequest([]byte(`{"audio": {}}`))
	fmt.Println(err)
	// Output:
	// Hi [.]
	// scheduler: invalid request: json: unknown field "audio"
}

func parseWith(fields string) (*chat.OpenAIRequest, error) {
	return chat.ParseOpenAIRequest([]byte(`{"messages": [{"role": "user", "content": "Hi", "refusal": null}], ` + fields + `}`))
}

func TestEveryFieldOfAnOpenAIRequestIsRead(t *testing.T) {
	got, err := parseWith(`"model": "m", "n": 128, "max_completion_tokens": 5, "temperature": 0, "top_p": 0.5,
		"frequency_penalty": 1, "presence_penalty": 2, "logit_bias": {"7": -3}, "seed": 0, "stop": ["a", "b"],
		"logprobs": true, "top_logprobs": 20, "stream": true, "stream_options": {"include_usage": true},
		"tools": [{"type":"function","function":{"name":"f"}}], "tool_choice": {"type": "function", "function": {"name": "f"}}, "parallel_tool_calls": true,
		"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": {"type":"null"}}},
		"chat_template_kwargs": {"enable_thinking": false}`)
	want := &chat.OpenAIRequest{
		Model: "m", ToolChoice: "f", Stream: true, IncludeUsage: true,
		Conversation: chat.Conversation{
			Messages:  []chat.Message{{Role: "user", Content: "Hi"}},
			Tools:     []json.RawMessage{[]byte(`{"type":"function","function":{"name":"f"}}`)},
			Variables: map[string]any{"enable_thinking": false},
		},
		Options: scheduler.Request{
			N: 128, MaxNewTokens: new(5), Temperature: new(0.0), TopP: 0.5, FrequencyPenalty: 1, PresencePenalty: 2,
			LogitBias: map[uint32]float64{7: -3}, Seed: new(0), Stop: []string{"a", "b"},
			Logprobs: true, TopLogprobs: 20, JSONSchema: `{"type":"null"}`,
		},
	}
	if err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestNullInAnOpenAIRequestIsTheDefault(t *testing.T) {
	got, err := parseWith(`"n": null, "max_tokens": null, "stop": null, "tool_choice": null, "response_format": null, "top_p": null,
		"chat_template_kwargs": {"enable_thinking": null}`)
	want := scheduler.Request{MaxNewTokens: new(scheduler.UntilContextFull)}
	if err != nil || !reflect.DeepEqual(got.Options, want) || got.ToolChoice != chat.ToolChoiceAuto || len(got.Conversation.Variables) > 0 {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestWhatAnOpenAIRequestCannotHaveIsNamed(t *testing.T) {
	for fields, cause := range map[string]string{
		`"n": 0`:                    "n must be",
		`"n": 129`:                  "n must be",
		`"n": "two"`:                "n cannot hold",
		`"top_p": 0`:                "top_p",
		`"stop": 1`:                 "stop",
		`"tool_choice": 1`:          "tool_choice",
		`"max_tokens": -1`:          "max_tokens",
		`"tools": [null]`:           "tools[0]",
		`"tools": [1]`:              "tools[0]",
		`"tool_choice": "required"`: "tool_choice",
		`"chat_template_kwargs": {"tools": true}`: "chat_template_kwargs",
		`"top_p": 1.5`:                                    "top_p",
		`"top_p": 1e-60`:                                  "top_p",
		`"temperature": -1`:                               "temperature",
		`"frequency_penalty": 2.5`:                        "frequency_penalty",
		`"presence_penalty": -3`:                          "presence_penalty",
		`"seed": -1`:                                      "seed",
		`"stop": ["a", null]`:                             "stop",
		`"logit_bias": {"1": 1e99}`:                       "logit_bias",
		`"messages": [{"role": 1}]`:                       "messages[0]: role cannot hold",
		`"messages": [{"role": "user"}]`:                  "content is missing",
		`"messages": [{"role": "tool", "content": null}]`: "content is missing",
		`"max_tokens": 1, "max_completion_tokens": 2`:     "differ",
		`"top_logprobs": 1`:                               "needs logprobs",
		`"logprobs": true, "top_logprobs": 21`:            "top_logprobs",
		`"parallel_tool_calls": false`:                    "parallel_tool_calls",
		`"stream_options": {"other": true}`:               "other",
		`"response_format": {"type": "json_schema"}`:      "response_format",
		`"chat_template_kwargs": {"bos_token": "x"}`:      "chat_template_kwargs",
		`"messages": []`:                                  "no messages",
		`"messages": [1]`:                                 "messages[0]",
		`"messages": [{"role": "<|im_end|>"}]`:            "role must be",
		`"messages": [{"role": "user", "audio": "a"}]`:    "audio",
		`"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]`: "data URL",
	} {
		if _, err := parseWith(fields); !errors.Is(err, scheduler.ErrInvalidRequest) || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s: got %v", fields, err)
		}
	}
}

func TestAnEscapedConversationHasTheSameTextAndNoMoreSpecialTokens(t *testing.T) {
	inner, err := text.NewClientOn(t.Context(), schedulertest.Fake(t).Client())
	if err != nil {
		t.Fatal(err)
	}
	const end = "<|im_end|>"
	const inJSON = `{"\u003c|im_end|>": "<|im_end|>"}`
	conversation := chat.Conversation{
		Tools: []json.RawMessage{[]byte(inJSON)},
		Messages: []chat.Message{
			{Role: end, Content: end, ReasoningContent: end, Name: end, ToolCallID: end},
			{Role: "a", ToolCalls: []chat.ToolCall{{ID: end, Type: end, Function: chat.FunctionCall{Name: end, Arguments: inJSON}}}},
			{Role: "a", Parts: []chat.Part{{Text: end}, {Text: "b"}}},
			{Role: "a", Parts: []chat.Part{{Text: "<|im"}, {Text: "_end"}, {Text: "|>"}}},
		},
	}
	template, err := chat.ParseTemplate(inner.Tokenizer(), `{{ tools | tojson }}{% for m in messages %}{{ m | tojson }}
		{% if m.content is not string %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endif %}{% endfor %}`)
	if err != nil {
		t.Fatal(err)
	}
	specials := func(conversation chat.Conversation) (count int, spelled string) {
		prompt, err := template.Render(conversation)
		if err != nil {
			t.Fatal(err)
		}
		ids, _ := inner.Tokenizer().Encode(prompt, false)
		for _, id := range ids {
			if spelled += string(inner.Tokenizer().TokenBytes(id)); inner.Tokenizer().IsSpecial(id) {
				count++
			}
		}
		return count, spelled
	}
	before, _ := specials(conversation)
	after, spelled := specials(conversation.Escape(inner.Tokenizer()))
	if after != 0 || strings.Count(spelled, end) < before || before < 14 {
		t.Errorf("%d special tokens became %d, in %s", before, after, spelled)
	}
	if again, _ := specials(conversation); again != before {
		t.Error("the original has changed")
	}
}
