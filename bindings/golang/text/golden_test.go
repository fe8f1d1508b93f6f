package text_test

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/text"
	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

// tests/golden/README.md describes the fields. The Python client must pass the same cases.
type goldenCase struct {
	Name, Stop, Regex, Text string
	Prompt, Output          []string
	Kept                    int
	KeepSpecialTokens       bool `json:"keep_special_tokens"`
}

func readGolden(t *testing.T) (*tokenizer.Tokenizer, []goldenCase) {
	var golden struct {
		Version   int
		Tokenizer json.RawMessage
		Cases     []goldenCase
	}
	data, err := os.ReadFile("../../../tests/golden/text.json")
	if err = cmp.Or(err, json.Unmarshal(data, &golden)); err != nil || golden.Version != 1 || len(golden.Cases) == 0 {
		t.Fatalf("version %d with %d cases: %v", golden.Version, len(golden.Cases), err)
	}
	path := filepath.Join(t.TempDir(), "tokenizer.json")
	if err := os.WriteFile(path, golden.Tokenizer, 0o600); err != nil {
		t.Fatal(err)
	}
	loaded, err := tokenizer.Load(path)
	if err != nil {
		t.Fatal(err)
	}
	return loaded, golden.Cases
}

func TestGoldenText(t *testing.T) {
	loaded, cases := readGolden(t)
	idsOf := func(tokens []string) (ids []uint32) {
		for _, token := range tokens {
			id, _ := loaded.TokenID(token)
			ids = append(ids, id)
		}
		return ids
	}
	for _, c := range cases {
		output := idsOf(c.Output)
		kept := output[:cmp.Or(c.Kept, len(output))]
		request := scheduler.Request{InputIDs: idsOf(c.Prompt), Regex: c.Regex}
		if c.Stop != "" {
			request.Stop = []string{c.Stop}
		}
		options := []text.Option{text.WithTokenizer(loaded)}
		if c.KeepSpecialTokens {
			options = append(options, text.WithSpecialTokens())
		}
		for tokenizerless, sent := range map[bool][]uint32{false: kept, true: output} {
			var streamed string
			var last *text.Completion
			for event, err := range dial(t, tokenizerless, testserver.Say(sent...), options...).Stream(t.Context(), "", request) {
				if err != nil {
					t.Fatalf("%s: %v", c.Name, err)
				}
				streamed, last = streamed+event.Text, event.Completion
			}
			if streamed != c.Text || last.Text != c.Text || !slices.Equal(last.TokenIDs, kept) {
				t.Errorf("%s: got %q and %+v, want %q", c.Name, streamed, last, c.Text)
			}
		}
	}
}
