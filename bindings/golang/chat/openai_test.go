package chat_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"testing"

	"example.com/sglang-scheduler/bindings/golang/chat"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

var weatherTool = []json.RawMessage{[]byte(`{"type":"function","function":{"name":"weather"}}`)}

func TestOnlyAFinishedCallEndsInToolCalls(t *testing.T) {
	var conversation chat.Conversation
	if err := json.Unmarshal([]byte(`{"messages": [{"role": "user", "content": [{"type": "text", "text": "Oslo?"}]}]}`), &conversation); err != nil {
		t.Fatal(err)
	}
	conversation.Tools = weatherTool
	result, err := client.Reply(ctx, conversation, scheduler.Request{})
	if err != nil {
		t.Fatal(err)
	}
	called := result.Completions[0]
	cutShort, plain := called, called
	cutShort.FinishReason, plain.ToolCalls = "length", nil
	for want, sample := range map[string]chat.Completion{"tool_calls": called, "length": cutShort, "stop": plain} {
		if got := sample.OpenAIFinishReason(); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestAConstraintNeedsTheToolsLeftOut(t *testing.T) {
	conversation, request := chat.Conversation{Messages: hello, Tools: weatherTool}, scheduler.Request{JSONSchema: "{}"}
	if _, err := client.Reply(ctx, conversation, request); !errors.Is(err, scheduler.ErrInvalidRequest) {
		t.Errorf("got %v", err)
	}
	if _, err := client.Reply(ctx, conversation, request, chat.WithToolChoice(chat.ToolChoiceNone)); err != nil {
		t.Error(err)
	}
}

func TestTheTokenClientIsTheTextClientsOwn(t *testing.T) {
	tokens := client.Scheduler()
	if tokens == nil || tokens != client.Text().Scheduler() || client.Backend() != tokens {
		t.Fatal("the clients differ")
	}
	if _, err := tokens.Generate(ctx, scheduler.Request{InputIDs: []uint32{1}}); err != nil {
		t.Error(err)
	}
}

func TestOpenAIsUnionsAreRead(t *testing.T) {
	for given, want := range map[string]string{
		`{"choice": "none", "stop": "a"}`:                                                 "{none [a]}",
		`{"choice": null, "stop": null}`:                                                  "{ []}",
		`{"choice": {"type": "function", "function": {"name": "f"}}, "stop": ["a", "b"]}`: "{f [a b]}",
		`{"choice": {"type": "function", "function": {"name": "none"}}}`:                  "refused",
		`{"choice": {"type": "custom"}}`:                                                  "refused",
		`{"stop": [1]}`:                                                                   "refused",
	} {
		var body struct {
			Choice chat.ToolChoice
			Stop   chat.Strings
		}
		got := "refused"
		if json.Unmarshal([]byte(given), &body) == nil {
			got = fmt.Sprint(body)
		}
		if got != want {
			t.Errorf("%s gave %s, want %s", given, got, want)
		}
	}
}
