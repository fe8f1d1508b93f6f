// Command readback lets the Python tests see what this module reads in a reply.
//
// It reads a JSON array of cases, and writes one of answers. Its arguments are a worker's address and a
// tokenizer's folder, and one may be empty. Without an address, its own worker sends each case's tokens.
package main

import (
	"context"
	"encoding/json"
	"log"
	"os"

	"example.com/sglang-scheduler/bindings/golang/chat"
	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/text"
	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

type testCase struct {
	Chat    chat.Conversation
	Request scheduler.Request
	// Tools and Reasoning are parsers' names.
	Tools, Reasoning string
	// Chunks holds the tokens of each message that our own worker sends.
	Chunks [][]uint32
}

// An answer holds each sample twice: from the result, and as the sum of its events.
type answer struct {
	Whole    []chat.Message `json:"whole"`
	Streamed []chat.Message `json:"streamed"`
}

func main() {
	var cases []testCase
	if err := json.NewDecoder(os.Stdin).Decode(&cases); err != nil {
		log.Fatal(err)
	}
	target, folder, scripts := os.Args[1], os.Args[2], make(chan [][]uint32, len(cases))
	if target == "" {
		target = serve(scripts)
	}
	var options []text.Option
	if folder != "" {
		t, err := tokenizer.Load(folder)
		if err != nil {
			log.Fatal(err)
		}
		options = append(options, text.WithTokenizer(t))
	}
	client, err := chat.Dial(context.Background(), target, options...)
	if err != nil {
		log.Fatal(err)
	}
	answers := make([]answer, len(cases))
	for i, c := range cases {
		scripts <- c.Chunks
		answers[i] = c.run(client)
	}
	if err := json.NewEncoder(os.Stdout).Encode(answers); err != nil {
		log.Fatal(err)
	}
}

func serve(scripts <-chan [][]uint32) (address string) {
	return testserver.Listen(testserver.Worker{OnGenerate: func(request *sglangpb.GenerateRequest, stream testserver.Stream) error {
		var responses []*sglangpb.GenerateResponse
		var all []uint32
		for _, ids := range <-scripts {
			responses, all = append(responses, testserver.Chunk(0, ids...)), append(all, ids...)
		}
		end := testserver.Complete(0, uint32(len(all)), all...)
		end.GetComplete().FinishReason = "stop"
		return testserver.Respond(append(responses, end)...)(request, stream)
	}}.Server())
}

func (c testCase) run(client *chat.Client) (a answer) {
	sums := make([]chat.Completion, max(c.Request.N, 1))
	for event, err := range client.StreamReply(context.Background(), c.Chat, c.Request, chat.WithToolParser(c.Tools), chat.WithReasoningParser(c.Reasoning)) {
		if err != nil {
			log.Fatal(err)
		}
		sum := &sums[event.Index]
		sum.Text, sum.Reasoning, sum.ToolCalls = sum.Text+event.Text, sum.Reasoning+event.Reasoning, append(sum.ToolCalls, event.ToolCalls...)
		if event.Result != nil {
			for i, sample := range event.Result.Completions {
				a.Whole, a.Streamed = append(a.Whole, sample.Message()), append(a.Streamed, sums[i].Message())
			}
		}
	}
	return a
}
