package chat_test

import (
	"encoding/json"
	"errors"
	"reflect"
	"strings"
	"testing"

	"example.com/sglang-scheduler/bindings/golang/chat"
	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

var noteTool = []json.RawMessage{[]byte(`{"type": "function", "function": {"name": "note", "parameters": {"properties": {"count": {"type": "integer"}}}}}`)}

// spell answers with a reply's bytes, one at a time, and then EOS.
func spell(reply string) testserver.Handler {
	var ids []uint32
	for _, b := range []byte(reply) {
		ids = append(ids, uint32(b))
	}
	return testserver.Say(append(ids, testserver.EOS)...)
}

// dialWorker takes a chat template, or "" for the usual one, which writes no calls.
func dialWorker(t *testing.T, template string, handler testserver.Handler) *chat.Client {
	files := testserver.TokenizerFiles()
	if template != "" {
		files["chat_template.jinja"] = template
	}
	client, err := chat.Dial(ctx, testserver.Serve(t, testserver.TokenizerServer(testserver.Worker{OnGenerate: handler}, testserver.TokenizerArchive(files))))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { client.Close() })
	return client
}

func TestReplyParsesWhatGenerateLeavesRaw(t *testing.T) {
	const arguments = `{"z":123456789012345678901234567890,"a":"<é>","count":7}`
	const raw = `<think>Hm.</think>So.<tool_call>{"name": "note", "arguments": ` + arguments + `}</tool_call>`
	client, conversation := dialWorker(t, "", spell(raw)), chat.Conversation{Messages: hello, Tools: noteTool}
	if result, err := client.Generate(ctx, conversation, scheduler.Request{}); err != nil || result.Completions[0].Text != raw {
		t.Errorf("Generate gave %+v and %v", result, err)
	}
	result, err := client.Reply(ctx, conversation, scheduler.Request{}, chat.WithToolParser("hermes"))
	if err != nil || len(result.Completions[0].ToolCalls) != 1 {
		t.Fatal(result, err)
	}
	id := result.Completions[0].ToolCalls[0].ID
	call := chat.ToolCall{ID: id, Type: "function", Function: chat.FunctionCall{Name: "note", Arguments: arguments}}
	want := chat.Message{Role: "assistant", Content: "So.", ReasoningContent: "Hm.", ToolCalls: []chat.ToolCall{call}}
	if got := result.Completions[0].Message(); !reflect.DeepEqual(got, want) || len(id) != 9 || len(result.Completions[0].TokenIDs) != len(raw)+1 {
		t.Errorf("got %+v", result)
	}
}

func TestEventsComeAsSoonAsTheyAreSure(t *testing.T) {
	var seen []string
	for event, err := range dialWorker(t, "", spell("<think>a</think>b<c")).StreamReply(ctx, chat.Conversation{Messages: hello}, scheduler.Request{}) {
		if err != nil {
			t.Fatal(err)
		}
		seen = append(seen, strings.ToUpper(event.Reasoning)+event.Text)
	}
	if got, want := strings.Join(seen, "|"), "|||||||A|||||||||b|<|c||"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestAWrongParserIsRefusedWithTheRightNames(t *testing.T) {
	for name, option := range map[string]chat.ReplyOption{"WithToolParser": chat.WithToolParser("gemma"), "WithReasoningParser": chat.WithReasoningParser("gemma")} {
		_, err := client.Reply(ctx, chat.Conversation{Messages: hello}, scheduler.Request{}, option)
		if !errors.Is(err, scheduler.ErrInvalidRequest) || !strings.Contains(err.Error(), name) || !strings.Contains(err.Error(), "gemma4") {
			t.Errorf("got %v", err)
		}
	}
}

func TestAnUnknownFormatStaysTextWithOneWarning(t *testing.T) {
	warnings, client := logged(t), dialWorker(t, "", spell("CALL note"))
	reply := func(tools []json.RawMessage, options ...chat.ReplyOption) int {
		result, err := client.Reply(ctx, chat.Conversation{Messages: hello, Tools: tools}, scheduler.Request{}, options...)
		if err != nil || result.Completions[0].Text != "CALL note" {
			t.Fatal(result, err)
		}
		return strings.Count(warnings.String(), "WithToolParser")
	}
	if counts := [...]int{reply(nil), reply(noteTool, chat.WithToolParser("hermes")), reply(noteTool), reply(noteTool)}; counts != [...]int{0, 0, 1, 1} {
		t.Errorf("got %v warnings: %s", counts, warnings)
	}
}

func TestAnOpenThoughtDelaysAConstraint(t *testing.T) {
	told := make(chan bool, 1)
	client := dialWorker(t, "{{ messages[0].content }}<think>\n", func(request *sglangpb.GenerateRequest, stream testserver.Stream) error {
		told <- request.GetRequireReasoning()
		return spell("a</think>b")(request, stream)
	})
	for _, regex := range []string{"", "b"} {
		result, err := client.Reply(ctx, chat.Conversation{Messages: hello}, scheduler.Request{Regex: regex})
		if err != nil || result.Completions[0].Reasoning != "a" || result.Completions[0].Text != "b" || <-told != (regex != "") {
			t.Errorf("%q: got %+v and %v", regex, result, err)
		}
	}
}

func TestAContinuedMessageCanLeaveTheReplyInAThought(t *testing.T) {
	messages := []chat.Message{hello[0], {Role: "assistant", Content: "<think>Let me"}}
	result, err := dialWorker(t, "", spell(" see.</think>Yes")).Reply(ctx, chat.Conversation{Messages: messages, ContinueFinalMessage: true}, scheduler.Request{})
	if err != nil || result.Completions[0].Reasoning != " see." || result.Completions[0].Text != "Yes" {
		t.Errorf("got %+v and %v", result, err)
	}
}

// If any of these were read again for each piece, or for each repeat, it would take hours.
func TestLongRepliesTakeLinearTime(t *testing.T) {
	const count = 1 << 17
	loaded, model := goldenReply{}.load(t)
	choice, _ := model.Choose("qwen3_coder", "")
	_, _, tools := readGolden(t)
	for _, reply := range []string{
		"<tool_call>" + strings.Repeat(" ", count),
		`<tool_call>{"name": "note", "arguments": {"body": "` + strings.Repeat("}", count),
		"<tool_call><function=note>" + strings.Repeat("<parameter=body>", count/8),
		strings.Repeat("<tool_call>{", count/8),
	} {
		got := readInPieces(t, loaded, choice.After("", "", tools, false).NewParser(false), reply, "", func() int { return 1 })
		if got.Text != reply {
			t.Errorf("%.40q became %.40q", reply, got.Text)
		}
	}
}
