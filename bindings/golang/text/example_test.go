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
	ctx    = context.Background()
	target string
)

// withWorker serves the examples' worker while the tests run.
type withWorker struct{ *testing.M }

func (m withWorker) Run() int {
	server := testserver.TokenizerServer(testserver.Worker{OnGenerate: testserver.Say(red, green, blue)}, testserver.TokenizerArchive(testserver.TokenizerFiles()))
	defer server.Stop()
	target = testserver.Listen(server)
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
