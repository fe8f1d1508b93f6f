package chat_test

import (
	"context"
	"encoding/json"
	"errors"
	"log"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"example.com/sglang-scheduler/bindings/golang/chat"
	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

var (
	ctx    = context.Background()
	target string
	client *chat.Client
	hello  = []chat.Message{{Role: "user", Content: "hello"}}
)

// answer names colours, as a call or an object if a schema asks for one. Asked about Oslo, it thinks
// and calls a tool.
func answer(request *sglangpb.GenerateRequest, stream testserver.Stream) error {
	if prompt := client.Tokenizer().Decode(request.GetTokenized().GetInputIds(), false); strings.Contains(prompt, "Oslo") {
		return spell(`<think>I should look.</think><tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>`)(request, stream)
	}
	schema, reply := request.SamplingParams.GetJsonSchema(), `{"colour": "red"}`
	if schema == "" {
		return testserver.Say(testserver.Red, testserver.Green, testserver.Blue, testserver.EOS)(request, stream)
	}
	if strings.Contains(schema, `"paint"`) {
		reply = `[{"name": "paint", "parameters": ` + reply + `}]`
	}
	return spell(reply)(request, stream)
}

// withWorker serves the examples' worker while the tests run.
type withWorker struct{ *testing.M }

func (m withWorker) Run() int {
	worker := testserver.Worker{OnGenerate: answer}
	server := testserver.TokenizerServer(worker, testserver.TokenizerArchive(testserver.TokenizerFiles()))
	defer server.Stop()
	target = testserver.Listen(server)
	var err error
	if client, err = chat.Dial(ctx, target); err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	return m.M.Run()
}

func TestMain(m *testing.M) { goleak.VerifyTestMain(withWorker{m}) }

func TestAMalformedConversationIsRefused(t *testing.T) {
	badCall := []chat.ToolCall{{Function: chat.FunctionCall{Name: "f", Arguments: "{"}}}
	for want, conversation := range map[string]chat.Conversation{
		"no messages":    {},
		"no role":        {Messages: []chat.Message{{Content: "a"}}},
		"ToolCalls[0]":   {Messages: []chat.Message{{Role: "assistant", ToolCalls: badCall}}},
		"Tools[0]":       {Messages: hello, Tools: []json.RawMessage{[]byte("[")}},
		`Variables["f"]`: {Messages: hello, Variables: map[string]any{"f": func() {}}},
	} {
		_, err := client.Generate(ctx, conversation, scheduler.Request{})
		if !errors.Is(err, scheduler.ErrInvalidRequest) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestATemplatesFaultsAreErrors(t *testing.T) {
	for template, want := range map[string]string{
		"":                                   "no chat template",
		"please lookup":                      `leaves out the tool "lookup"`,
		"{{ tools | map('pprint') | join }}": "would not render as in Python",
		"{{ strftime_now('%-U') }}":          "would not render as in Python",
		"{% if":                              "template is invalid",
		"{{ 'a' * none }}":                   "refuses these messages",
		"{{ messages[0].content }}":          `leaves out the tool "lookup"`,
	} {
		files := testserver.TokenizerFiles()
		files["chat_template.jinja"] = template
		client, err := chat.Dial(ctx, testserver.Serve(t, testserver.TokenizerServer(testserver.Worker{}, testserver.TokenizerArchive(files))))
		if err == nil {
			tools := []json.RawMessage{[]byte(`{"function": {"name": "lookup"}}`)}
			for _, err = range client.Stream(ctx, chat.Conversation{Messages: hello, Tools: tools}, scheduler.Request{}) {
			}
			client.Close()
		}
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %s", template, err, want)
		}
	}
}

func TestTheTokenLevelClientLinksNoneOfThis(t *testing.T) {
	packages, err := exec.Command("go", "list", "-C", "..", "-deps", "./scheduler").Output()
	if err != nil {
		t.Fatal(err)
	}
	if found := regexp.MustCompile(`regexp2|jinja|golang/(tokenizer|text|chat)`).Find(packages); found != nil {
		t.Errorf("package scheduler depends on %s", found)
	}
}

func TestTheManualsCodeIsFromExamplesThatRun(t *testing.T) {
	read := func(path string) string {
		data, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		return string(data)
	}
	examples := strings.ReplaceAll(read("example_test.go")+read("../text/example_test.go"), "\n\t", "\n")
	blocks := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(read("../../../docs/guides/go-text.md"), -1)
	if len(blocks) == 0 {
		t.Fatal("the manual has no Go code")
	}
	for _, block := range blocks {
		if !strings.Contains(examples, "() {\n"+block[1]+"// Output:") {
			t.Errorf("this is not the body of an example:\n%s", block[1])
		}
	}
}
