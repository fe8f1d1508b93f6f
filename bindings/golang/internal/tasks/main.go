// Command tasks lets Python's tests run package text's calls against the server that its argument
// names. It reads a JSON list of cases, and writes each one's result or error.
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/text"
)

type task struct {
	Call, Prompt string
	Texts        []string
	Dimensions   int
	Request      scheduler.Request
}

func (t task) run(ctx context.Context, client *text.Client) (any, error) {
	switch t.Call {
	case "embed":
		return client.Embed(ctx, t.Texts, text.WithDimensions(t.Dimensions))
	case "classify":
		return client.Classify(ctx, t.Texts)
	case "rerank":
		return client.Rerank(ctx, t.Prompt, t.Texts)
	case "score":
		return client.Score(ctx, t.Prompt, t.Texts[0], t.Request)
	}
	result, err := client.Generate(ctx, t.Prompt, t.Request)
	if err != nil {
		return nil, err
	}
	return text.NewOpenAILogprobs(client.Tokenizer(), result.Completions[0].Logprobs), nil
}

func main() {
	ctx := context.Background()
	client, err := text.Dial(ctx, os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	var tasks []task
	if err := json.NewDecoder(os.Stdin).Decode(&tasks); err != nil {
		log.Fatal(err)
	}
	var answers []any
	for _, each := range tasks {
		answer, err := each.run(ctx, client)
		if err != nil {
			answer = err.Error()
		}
		answers = append(answers, answer)
	}
	if err := json.NewEncoder(os.Stdout).Encode(answers); err != nil {
		log.Fatal(err)
	}
}
