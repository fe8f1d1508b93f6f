package chat_test

import (
	"cmp"
	"encoding/json"
	"reflect"
	"strings"
	"testing"
	"unicode/utf8"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/replies"
)

// FuzzReplies damages a golden case's reply, and its response_template, or else its chat template,
// or else its prompt.
func FuzzReplies(f *testing.F) {
	cases, refused, tools := readGolden(f)
	cases = append(cases, refused...)
	for i, c := range cases {
		f.Add(uint(i), cmp.Or(string(c.ResponseTemplate), c.ChatTemplate, c.Prompt), c.Reply)
	}
	logged(f)
	byteTokens, plain := goldenReply{}.load(f)
	f.Fuzz(func(t *testing.T, index uint, damaged, reply string) {
		c, model := cases[index%uint(len(cases))], plain
		switch {
		case c.ResponseTemplate != nil:
			if c.ResponseTemplate = []byte(damaged); !json.Valid(c.ResponseTemplate) {
				return
			}
			_, model = c.load(t)
		case c.ChatTemplate != "":
			c.ChatTemplate = damaged
			if _, model = c.load(t); model == nil {
				return
			}
		default:
			c.Prompt = strings.ToValidUTF8(damaged, "?")
		}
		choice, err := model.Choose(c.ToolParser, c.ReasoningParser)
		if err != nil {
			return
		}
		reading := choice.After(c.Prompt, c.Prefill, tools, false)
		var whole replies.Delta
		for i, size := range cuts(reply, uint64(len(reply))) {
			got := readInPieces(t, byteTokens, reading.NewParser(c.RequireReasoning), reply, c.Stop, size)
			if !utf8.ValidString(got.Text) || !utf8.ValidString(got.Reasoning) {
				t.Fatalf("%q is not UTF-8", got)
			}
			for j, call := range got.Calls {
				if !json.Valid([]byte(call.Arguments)) || call.Arguments[0] != '{' || call.ID == "" {
					t.Fatalf("%q is no call", call)
				}
				got.Calls[j].ID = "" // It may be random.
			}
			if i == 0 {
				whole = got
			} else if !reflect.DeepEqual(got, whole) {
				t.Fatalf("cut %d gives %q, and the whole reply %q", i, got, whole)
			}
		}
	})
}
