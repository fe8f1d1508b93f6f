package chat_test

import (
	"encoding/json"
	"testing"

	"example.com/sglang-scheduler/bindings/golang/admin"
	"example.com/sglang-scheduler/bindings/golang/chat"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/schedulertest"
)

func TestTheFakesThoughtsAndCallsAreReadBack(t *testing.T) {
	const arguments = `{"city":"Tromsø </tool_call>"}`
	server := schedulertest.Fake(t)
	client, err := chat.Dial(t.Context(), server.Address)
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	conversation := chat.Conversation{Messages: hello, Tools: []json.RawMessage{
		[]byte(`{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}`),
	}}
	for choice, reasoning := range map[chat.ToolChoice]string{chat.ToolChoiceAuto: "I should look.", chat.ToolChoiceRequired: ""} {
		server.Script(admin.Rule{Reasoning: reasoning, ToolCalls: []admin.ToolCall{{Name: "weather", Arguments: arguments}}})
		result, err := client.Reply(t.Context(), conversation, scheduler.Request{MaxNewTokens: scheduler.Ptr(999)}, chat.WithToolChoice(choice))
		if err != nil {
			t.Fatal(err)
		}
		got, want := result.Completions[0], chat.FunctionCall{Name: "weather", Arguments: arguments}
		if got.Reasoning != reasoning || got.Text != "" || len(got.ToolCalls) != 1 || got.ToolCalls[0].Function != want {
			t.Errorf("%s gave %+v", choice, got)
		}
	}
}
