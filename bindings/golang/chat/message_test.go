package chat_test

import (
	"encoding/json"
	"errors"
	"strings"
	"testing"

	"example.com/sglang-scheduler/bindings/golang/chat"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/text"
)

const (
	takesText  = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}{{ '<next>' if add_generation_prompt }}"
	takesParts = "{% for m in messages %}{% for p in m.content %}[{{ p.text or p.type }}]{% endfor %}{% endfor %}"
	trims      = "{% for m in messages %}({{ m.thinking }}){{ m.content | trim }}.{% endfor %}"
)

var image = chat.Part{Image: &scheduler.Image{URL: "data:,"}}

func TestAMessagesJSONIsWrittenBackAsItWasRead(t *testing.T) {
	const imageURL = `{"role":"user","content":[{"image_url":{"url":"data:,"},"type":"image_url"}]}`
	for given, want := range map[string]string{
		`{"role":"user","content":"a","name":"n"}`: "",
		`{"role":"user","content":""}`:             "",
		`{"role":"assistant","content":null,"tool_calls":[{"type":"function","function":{"name":"f","arguments":"{}"}}]}`: "",
		`{"role":"user","content":[{"text":"","type":"text"}]}`:                                                           "",
		imageURL:          "",
		`{"role":"user"}`: `{"role":"user","content":""}`,
		`{"role":"user","content": [{"type":"image","url":"data:,"}]}`:          imageURL,
		`{"role":"user","content":[{"type":"image","image":"data:,"}]}`:         imageURL,
		`{"role":"user","content":[{"type":"image_url","image_url":"data:,"}]}`: imageURL,
	} {
		var message chat.Message
		if err := json.Unmarshal([]byte(given), &message); err != nil {
			t.Fatal(err)
		}
		if want == "" {
			want = given
		}
		if got, err := json.Marshal(message); string(got) != want || err != nil {
			t.Errorf("got %s, %v, want %s", got, err, want)
		}
	}
}

func TestContentOfAnotherKindIsRefused(t *testing.T) {
	for _, content := range []string{`1`, `{}`, `["a"]`, `[null]`, `[{"type":"text"}]`, `[{"type":"image"}]`, `[{"type":"input_audio"}]`} {
		err := json.Unmarshal([]byte(`{"role":"user","content":`+content+`}`), new(chat.Message))
		if err == nil || !strings.HasPrefix(err.Error(), "content ") {
			t.Errorf("%s: got %v", content, err)
		}
	}
}

func TestMessagesAreFittedToTheTemplateOrRefused(t *testing.T) {
	with := func(parts ...chat.Part) []chat.Message { return []chat.Message{hello[0], {Role: "user", Parts: parts}} }
	prefill := []chat.Message{{Role: "assistant", Content: "It is ", ReasoningContent: "Hm, "}}
	a, b := chat.Part{Text: "a"}, chat.Part{Text: "b"}
	preamble := []chat.Message{{Role: "assistant", Content: "Let me see", ReasoningContent: "Hm.", ToolCalls: []chat.ToolCall{{Function: chat.FunctionCall{Name: "f"}}}}}
	const refusesBoth = "{% for m in messages if m.content and m.thinking %}{{ raise_exception('not both') }}{% endfor %}"
	invalid, unsupported := scheduler.ErrInvalidRequest, errors.ErrUnsupported
	for _, c := range []struct {
		source       string
		conversation chat.Conversation
		want         string
		err          error
	}{
		{takesText, chat.Conversation{Messages: with(a, b)}, "<user>hello</><user>a\nb</><next>", nil},
		{refusesBoth + trims, chat.Conversation{Messages: preamble}, "(Hm.\n\nLet me see).", nil},
		{trims, chat.Conversation{Messages: preamble}, "(Hm.)Let me see.", nil},
		{takesParts, chat.Conversation{Messages: with(a, image)}, "[hello][a][image]", nil},
		{takesText, chat.Conversation{Messages: with(a, image)}, "no place for images", unsupported},
		{takesParts, chat.Conversation{Messages: with(chat.Part{Text: "a", Image: image.Image})}, "Parts[0]: both Text and Image", invalid},
		{takesParts, chat.Conversation{Messages: []chat.Message{{Role: "user", Content: "a", Parts: []chat.Part{b}}}}, "both Content and Parts", invalid},
		{takesText, chat.Conversation{Messages: prefill, ContinueFinalMessage: true}, "<assistant>It is ", nil},
		{trims, chat.Conversation{Messages: prefill, ContinueFinalMessage: true}, "(Hm, )It is", nil},
		{trims, chat.Conversation{Messages: prefill, ContinueReasoning: true}, "(Hm, ", nil},
		{takesParts, chat.Conversation{Messages: with(a, b, image), ContinueFinalMessage: true}, "[hello][a][b", nil},
		{takesParts, chat.Conversation{Messages: with(image), ContinueFinalMessage: true}, "no text in Parts", invalid},
		{takesText, chat.Conversation{Messages: prefill, ContinueReasoning: true}, "drops or changes", invalid},
		{trims, chat.Conversation{Messages: prefill, ContinueReasoning: true, ContinueFinalMessage: true}, "both Continue", invalid},
		{trims, chat.Conversation{Messages: prefill, ContinueReasoning: true, Variables: map[string]any{"add_generation_prompt": true}}, "add_generation_prompt", invalid},
		{"chatml.jinja", chat.Conversation{}, "must be Jinja text", invalid},
		{"{% if", chat.Conversation{}, "template is invalid", invalid},
	} {
		before, _ := json.Marshal(c.conversation)
		var got string
		template, err := chat.ParseTemplate(client.Tokenizer(), c.source)
		if err == nil {
			got, err = template.Render(c.conversation)
		}
		if !errors.Is(err, c.err) || err == nil && got != c.want || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %q, %v, want %q", got, err, c.want)
		}
		if after, _ := json.Marshal(c.conversation); string(after) != string(before) {
			t.Errorf("the caller's %s became %s", before, after)
		}
	}
}

func TestAModelWithoutATemplateChatsWithTheCallers(t *testing.T) {
	files := testserver.TokenizerFiles()
	files["tokenizer_config.json"] = "{}"
	worker := testserver.Worker{OnGenerate: testserver.Say(testserver.Red)}
	inner, err := text.Dial(ctx, testserver.Serve(t, testserver.TokenizerServer(worker, testserver.TokenizerArchive(files))))
	if err != nil {
		t.Fatal(err)
	}
	defer inner.Close()
	client, err := chat.NewClientWithTemplate(inner, takesParts)
	if err != nil {
		t.Fatal(err)
	}
	if result, err := client.Generate(ctx, chat.Conversation{Messages: hello}, scheduler.Request{}); err != nil || result.Completions[0].Text != "red" {
		t.Errorf("got %v, %v", result, err)
	}
	pictured := chat.Conversation{Messages: []chat.Message{{Role: "user", Parts: []chat.Part{image}}}}
	_, err = client.Generate(ctx, pictured, scheduler.Request{Images: []scheduler.Image{*image.Image}})
	if !errors.Is(err, scheduler.ErrInvalidRequest) || !strings.Contains(err.Error(), "both the messages and the request") {
		t.Errorf("got %v", err)
	}
}
