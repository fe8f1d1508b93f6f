package chat

import (
	"cmp"
	"encoding/json"
	"errors"
	"os"
	"strings"
	"testing"

	"google.golang.org/protobuf/types/known/structpb"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/jsonvalue"
	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/dialect"
	"example.com/sglang-scheduler/bindings/golang/internal/serving"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/text"
	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

var question = []Message{{Role: "user", Content: "abc"}}

// dialWith returns a client for a model with this template, on a server with these settings.
func dialWith(t *testing.T, template string, protocol scheduler.Protocol, serverArgs map[string]any) *Client {
	folder, files := t.TempDir(), testserver.TokenizerFiles()
	files["chat_template.jinja"] = template
	for name, content := range files {
		if err := os.WriteFile(folder+"/"+name, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	loaded, err := tokenizer.Load(folder)
	if err != nil {
		t.Fatal(err)
	}
	worker := testserver.Worker{OnServerInfo: func() (*sglangpb.GetServerInfoResponse, error) {
		args, err := structpb.NewStruct(serverArgs)
		return &sglangpb.GetServerInfoResponse{ServerArgs: args}, err
	}}
	client, err := Dial(t.Context(), testserver.Serve(t, worker.Server()), text.WithTokenizer(loaded), text.WithProtocol(protocol))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { client.Close() })
	return client
}

// tests/golden/README.md describes the fields. The Python client must pass the same cases.
func TestGoldenForcedCalls(t *testing.T) {
	var golden struct {
		Version   int
		Tools     map[string]json.RawMessage
		Templates map[string]string
		Cases     []struct {
			Name, Template string
			Tools          []string
			Protocol       scheduler.Protocol
			ServerArgs     map[string]any `json:"server_args"`
			Options        struct {
				ToolChoice       ToolChoice `json:"tool_choice"`
				ToolParser       string     `json:"tool_parser"`
				ReasoningParser  string     `json:"reasoning_parser"`
				RequireReasoning bool       `json:"require_reasoning"`
			}
			Sent json.RawMessage
		}
	}
	data, err := os.ReadFile("../../../tests/golden/forced.json")
	if err = cmp.Or(err, json.Unmarshal(data, &golden)); err != nil || golden.Version != 1 || len(golden.Cases) == 0 {
		t.Fatalf("version %d with %d cases: %v", golden.Version, len(golden.Cases), err)
	}
	for _, c := range golden.Cases {
		t.Run(c.Name, func(t *testing.T) {
			conversation := Conversation{Messages: question}
			for _, name := range c.Tools {
				conversation.Tools = append(conversation.Tools, golden.Tools[name])
			}
			client := dialWith(t, golden.Templates[c.Template], cmp.Or(c.Protocol, scheduler.SGLang), c.ServerArgs)
			settings := replySettings{toolParser: c.Options.ToolParser, reasoningParser: c.Options.ReasoningParser, toolChoice: c.Options.ToolChoice}
			call, err := client.prepare(conversation, scheduler.Request{RequireReasoning: c.Options.RequireReasoning}, settings)
			if err != nil {
				t.Fatal(err)
			}
			protocol, args := client.text.Server()
			if err := call.fit(serving.Server{Dialect: dialect.Named(string(protocol)), Args: args}, &call.request); err != nil {
				t.Fatal(err)
			}
			sent := &jsonvalue.Object{}
			for key, text := range map[string]string{"structural_tag": call.request.StructuralTag, "json_schema": call.request.JSONSchema} {
				if value, err := jsonvalue.Parse(text); err == nil {
					sent.Set(key, value)
				}
			}
			if call.request.RequireReasoning {
				sent.Set("require_reasoning", true)
			}
			want, _ := jsonvalue.Parse(string(c.Sent))
			if got, want := jsonvalue.Encode(sent), jsonvalue.Encode(want); got != want {
				t.Errorf("got  %s\nwant %s", got, want)
			}
		})
	}
}

func TestAToolChoiceThatCannotBeMetIsRefused(t *testing.T) {
	client := dialWith(t, "{{ tools }}", scheduler.SGLang, nil)
	for _, c := range []struct {
		tools, regex, want string
		choice             ToolChoice
	}{
		{`[]`, "", "without Tools", ToolChoiceRequired},
		{`[{"name": "f"}]`, "", `one of ["f"], got "g"`, "g"},
		{`[{"name": "f"}, {"name": "f"}]`, "", `two of Tools are called "f"`, "f"},
		{`[{"name": "f", "parameters": 1}]`, "", "Tools[0]: its parameters", "f"},
		{`[{"name": "f"}]`, "a", "another constraint", "f"},
	} {
		conversation := Conversation{Messages: question}
		json.Unmarshal([]byte(c.tools), &conversation.Tools)
		_, err := client.Reply(t.Context(), conversation, scheduler.Request{Regex: c.regex}, WithToolChoice(c.choice))
		if !errors.Is(err, scheduler.ErrInvalidRequest) || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %s", err, c.want)
		}
	}
}

func TestToolChoiceNoneHidesTheTools(t *testing.T) {
	client := dialWith(t, "{{ raise_exception('shown') if tools else 'red' }}", scheduler.SGLang, nil)
	conversation := Conversation{Messages: question, Tools: []json.RawMessage{[]byte(`{"name": "f"}`)}}
	for choice, isShown := range map[ToolChoice]bool{ToolChoiceNone: false, ToolChoiceAuto: true} {
		if _, err := client.prepare(conversation, scheduler.Request{}, replySettings{toolChoice: choice}); (err != nil) != isShown {
			t.Errorf("%s: got %v", choice, err)
		}
	}
}
