// Command driver lets the Python tests compare this module with tokenizers and transformers.
//
// Its argument is a tokenizer's folder. It reads a JSON array of cases, and writes one of answers.
package main

import (
	"encoding/json"
	"log"
	"os"

	"example.com/sglang-scheduler/bindings/golang/chat"
	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

type testCase struct {
	Text            *string
	IDs             []uint32
	Special, Escape bool
	Chat            *chat.Conversation
	// Template stands in for the tokenizer's own.
	Template string
}

type answer struct {
	IDs   []uint32 `json:"ids"`
	Text  string   `json:"text"`
	Error string   `json:"error,omitempty"`
}

func main() {
	t, err := tokenizer.Load(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	var cases []testCase
	if err := json.NewDecoder(os.Stdin).Decode(&cases); err != nil {
		log.Fatal(err)
	}
	answers := make([]answer, len(cases))
	for i, c := range cases {
		if answers[i], err = c.run(t); err != nil {
			answers[i].Error = err.Error()
		}
	}
	if err := json.NewEncoder(os.Stdout).Encode(answers); err != nil {
		log.Fatal(err)
	}
}

func (c testCase) run(t *tokenizer.Tokenizer) (a answer, err error) {
	if c.Chat != nil {
		template, err := chat.NewTemplate(t)
		if c.Template != "" {
			template, err = chat.ParseTemplate(t, c.Template)
		}
		if err == nil {
			a.Text, err = template.Render(*c.Chat)
		}
		return a, err
	}
	if a.IDs = c.IDs; c.Text != nil {
		if c.Escape {
			*c.Text = t.Escape(*c.Text)
		}
		a.IDs, err = t.Encode(*c.Text, c.Special)
	}
	a.Text = t.Decode(a.IDs, !c.Special)
	return a, err
}
