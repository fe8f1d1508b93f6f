package chat_test

import (
	"bytes"
	"cmp"
	"encoding/json"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"

	"example.com/sglang-scheduler/bindings/golang/chat"
	"example.com/sglang-scheduler/bindings/golang/chat/internal/jsonvalue"
	"example.com/sglang-scheduler/bindings/golang/chat/internal/replies"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

// tests/golden/README.md describes the fields. The Python client must pass the same cases.
type goldenReply struct {
	Name, Prompt, Prefill, Reply, Stop, Text, Reasoning, Error string

	ToolParser       string          `json:"tool_parser"`
	ReasoningParser  string          `json:"reasoning_parser"`
	ChatTemplate     string          `json:"chat_template"`
	ResponseTemplate json.RawMessage `json:"response_template"`
	NoTools          bool            `json:"no_tools"`
	RequireReasoning bool            `json:"require_reasoning"`
	Chosen           []string
	Calls            []struct {
		ID, Name  string
		Arguments json.RawMessage
	}
}

func readGolden(t testing.TB) (cases, refused []goldenReply, tools replies.Tools) {
	var golden struct {
		Version                             int
		Tools                               map[string]json.RawMessage
		Rules, Templates, Families, Refused []goldenReply
	}
	data, err := os.ReadFile("../../../tests/golden/replies.json")
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	if err = cmp.Or(err, decoder.Decode(&golden)); err != nil || golden.Version != 1 || len(golden.Rules) == 0 || len(golden.Refused) == 0 {
		t.Fatalf("version %d with %d rules: %v", golden.Version, len(golden.Rules), err)
	}
	tools = replies.Tools{}
	for name, schema := range golden.Tools {
		parsed, _ := jsonvalue.Parse(string(schema))
		tools[name] = parsed.(*jsonvalue.Object)
	}
	return slices.Concat(golden.Rules, golden.Templates, golden.Families), golden.Refused, tools
}

// load returns a tokenizer whose token i is byte i, with the case's templates. The model is nil if
// the chat template is invalid.
func (c goldenReply) load(t testing.TB) (*tokenizer.Tokenizer, *replies.Model) {
	const silent = "{% for message in messages %}{{ message.content }}{% endfor %}"
	config, err := json.Marshal(map[string]any{"chat_template": cmp.Or(c.ChatTemplate, silent), "response_template": c.ResponseTemplate})
	folder := t.TempDir()
	for name, data := range map[string]string{"tokenizer.json": testserver.TokenizerFiles()["tokenizer.json"], "tokenizer_config.json": string(config)} {
		err = cmp.Or(err, os.WriteFile(filepath.Join(folder, name), []byte(data), 0o600))
	}
	loaded, loadErr := tokenizer.Load(folder)
	if err = cmp.Or(err, loadErr); err != nil {
		t.Fatal(err)
	}
	return loaded, chat.NewModel(loaded)
}

// readInPieces gives a parser the reply in pieces of so many bytes, and returns the sum of the deltas.
func readInPieces(t testing.TB, byteTokens *tokenizer.Tokenizer, parser *replies.Parser, reply, stop string, size func() int) (sum replies.Delta) {
	var text, reasoning strings.Builder
	add := func(delta replies.Delta) {
		text.WriteString(delta.Text)
		reasoning.WriteString(delta.Reasoning)
		sum.Calls = append(sum.Calls, delta.Calls...)
	}
	decoder := byteTokens.NewDecoder(false)
	for reply != "" {
		var piece strings.Builder
		for range min(size(), len(reply)) {
			piece.WriteString(decoder.Push(uint32(reply[0])))
			reply = reply[1:]
		}
		add(parser.Push(piece.String()))
	}
	add(parser.Finish(decoder.Flush(), stop))
	if sum.Text, sum.Reasoning = text.String(), reasoning.String(); !reflect.DeepEqual(sum, parser.All()) {
		t.Errorf("the deltas add up to %q, and the whole is %q", sum, parser.All())
	}
	return sum
}

// cuts returns ways to size pieces: whole, by byte, and at random.
func cuts(reply string, seed uint64) []func() int {
	random := rand.New(rand.NewPCG(seed, 0))
	upTo := func(most int) func() int { return func() int { return 1 + random.IntN(most) } }
	return []func() int{func() int { return len(reply) }, upTo(1), upTo(4), upTo(12), upTo(40), upTo(len(reply) + 1)}
}

// plainNumbers respells each number with a fraction or an exponent, which Go keeps as it was written.
func plainNumbers(text string) string {
	var visit func(any) any
	visit = func(value any) any {
		switch value := value.(type) {
		case json.Number:
			if number, _ := value.Float64(); strings.ContainsAny(value.String(), ".eE") {
				return json.Number(strconv.FormatFloat(number, 'e', -1, 64))
			}
		case []any:
			for i := range value {
				value[i] = visit(value[i])
			}
		case *jsonvalue.Object:
			for key, each := range value.All() {
				value.Set(key, visit(each))
			}
		}
		return value
	}
	value, _ := jsonvalue.Parse(text)
	return jsonvalue.Encode(visit(value))
}

// logged returns what the default logger gets until the test ends.
func logged(t testing.TB) *bytes.Buffer {
	buffer, before := new(bytes.Buffer), slog.Default()
	slog.SetDefault(slog.New(slog.NewTextHandler(buffer, nil)))
	t.Cleanup(func() { slog.SetDefault(before) })
	return buffer
}

func TestGoldenReplies(t *testing.T) {
	cases, _, offered := readGolden(t)
	for _, c := range cases {
		t.Run(c.Name, func(t *testing.T) {
			warnings := logged(t)
			loaded, model := c.load(t)
			choice, err := model.Choose(c.ToolParser, c.ReasoningParser)
			if err != nil || warnings.Len() > 0 {
				t.Fatal(err, warnings)
			}
			if chosen := []string{choice.Tools.Name, choice.Reasoning.Name}; c.Chosen != nil && !slices.Equal(chosen, c.Chosen) {
				t.Errorf("chose %q, want %q", chosen, c.Chosen)
			}
			tools := offered
			if c.NoTools {
				tools = nil
			}
			reading := choice.After(c.Prompt, c.Prefill, tools, false)
			for i, size := range cuts(c.Reply, 0) {
				got := readInPieces(t, loaded, reading.NewParser(c.RequireReasoning), c.Reply, c.Stop, size)
				isRight := got.Text == c.Text && got.Reasoning == c.Reasoning && len(got.Calls) == len(c.Calls)
				for j := 0; isRight && j < len(c.Calls); j++ {
					call, want := got.Calls[j], c.Calls[j]
					isRight = call.ID != "" && call.ID == cmp.Or(want.ID, call.ID) && call.Name == want.Name &&
						plainNumbers(call.Arguments) == plainNumbers(string(want.Arguments))
				}
				if !isRight {
					t.Fatalf("cut %d of %q:\n got %q\nwant %q %q %q", i, c.Reply, got, c.Text, c.Reasoning, c.Calls)
				}
			}
		})
	}
}

func TestGoldenRefusals(t *testing.T) {
	_, refused, _ := readGolden(t)
	for _, c := range refused {
		warnings := logged(t)
		_, model := c.load(t)
		if choice, err := model.Choose("", ""); err != nil || choice.Tools.Name != "default" || !strings.Contains(warnings.String(), c.Error) {
			t.Errorf("%s: got %v, and the warnings %q", c.Error, err, warnings)
		}
		if _, err := model.Choose("response_template", ""); err == nil || !strings.Contains(err.Error(), "WithToolParser") || !strings.Contains(err.Error(), c.Error) {
			t.Errorf("got %v, want %s", err, c.Error)
		}
	}
}

func TestTheTableIsPythons(t *testing.T) {
	ours, ourErr := os.ReadFile("internal/replies/reply_formats.json")
	theirs, err := os.ReadFile("../../../python/client/sglang_scheduler/text/reply_formats.json")
	if err = cmp.Or(err, ourErr); err != nil || !bytes.Equal(ours, theirs) {
		t.Errorf("the copies differ (%v); run: go -C bindings/golang/chat generate ./internal/replies", err)
	}
}
