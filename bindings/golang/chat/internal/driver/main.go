// Command driver lets the Python tests compare this module with tokenizers and transformers.
//
// Its argument is a tokenizer's folder. It reads a JSON array of cases, and writes one of answers.
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"

	"example.com/sglang-scheduler/bindings/golang/chat"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

type testCase struct {
	Text            *string
	IDs             []uint32
	Special, Escape bool
	// With Second, the two texts are a pair.
	Second    *string
	MaxTokens int
	Chat      *chat.Conversation
	// Template stands in for the tokenizer's own.
	Template string
	// With a Target, that worker answers the chat greedily, in three tokens.
	Target string
}

type answer struct {
	IDs      []uint32                 `json:"ids"`
	Segments []uint32                 `json:"segments,omitempty"`
	Text     string                   `json:"text"`
	Logprobs []scheduler.TokenLogprob `json:"logprobs,omitempty"`
	Error    string                   `json:"error,omitempty"`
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
	if c.Target != "" {
		return c.ask()
	}
	if c.Chat != nil {
		template, err := c.template(t)
		if err == nil {
			a.Text, err = template.Render(*c.Chat)
		}
		return a, err
	}
	if c.Second != nil {
		a.IDs, a.Segments, err = t.EncodePair(*c.Text, *c.Second, c.MaxTokens)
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

// compiled holds the templates so far, by their source.
var compiled = map[string]*chat.Template{}

func (c testCase) template(t *tokenizer.Tokenizer) (_ *chat.Template, err error) {
	if c.Template == "" {
		return chat.NewTemplate(t)
	}
	if compiled[c.Template] == nil {
		compiled[c.Template], err = chat.ParseTemplate(t, c.Template)
	}
	return compiled[c.Template], err
}

func (c testCase) ask() (answer, error) {
	client, err := chat.Dial(context.Background(), c.Target)
	if err != nil {
		return answer{}, err
	}
	defer client.Close()
	request := scheduler.Request{Temperature: scheduler.Ptr(0.0), MaxNewTokens: scheduler.Ptr(3), Logprobs: true}
	result, err := client.Generate(context.Background(), *c.Chat, request)
	if err != nil {
		return answer{}, err
	}
	sample := result.Completions[0]
	return answer{IDs: sample.TokenIDs, Text: sample.Text, Logprobs: sample.Logprobs}, nil
}
