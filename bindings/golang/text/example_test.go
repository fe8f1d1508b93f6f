package text_test

import (
	"context"
	"fmt"
	"log"
	"testing"

	"go.uber.org/goleak"

	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/text"
)

var (
	ctx           = context.Background()
	target        string
	encoderTarget string
)

// withWorker serves the examples' worker while the tests run.
type withWorker struct{ *testing.M }

func (m withWorker) Run() int {
	server := testserver.TokenizerServer(testserver.Worker{OnGenerate: testserver.Say(red, green, blue)}, testserver.TokenizerArchive(testserver.TokenizerFiles()))
	defer server.Stop()
	target = testserver.Listen(server)
	encoder := encoderServer(1, countTokens, nil)
	defer encoder.Stop()
	encoderTarget = testserver.Listen(encoder)
	return m.M.Run()
}

func TestMain(m *testing.M) { goleak.VerifyTestMain(withWorker{m}) }

func ExampleClient_Generate() {
	client, err := text.Dial(ctx, target)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	result, err := client.Generate(ctx, "Three colours:", scheduler.Request{Stop: []string{" blue"}})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(result.Completions[0].Text)
	// Output: red green
}

func ExampleWithClientOptions() {
	client, err := text.Dial(ctx, target, text.WithClientOptions(scheduler.WithMaxRetries(0)))
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	fmt.Println(client.Scheduler().Protocol(ctx))
	// Output: sglang <nil>
}

func ExampleClient_Embed() {
	client, err := text.Dial(ctx, encoderTarget)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	embeddings, err := client.Embed(ctx, []string{"a cat", "two dogs"})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(embeddings.Vectors, embeddings.PromptTokens)
	// Output: [[5] [8]] 13
}

func ExampleClient_Rerank() {
	client, err := text.Dial(ctx, encoderTarget)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	ranked, err := client.Rerank(ctx, "Where is the cat?", []string{"It rains.", "The cat is on the mat."})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(ranked[0].Index, ranked[0].Document)
	// Output: 1 The cat is on the mat.
}
