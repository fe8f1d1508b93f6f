package pool_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/pool"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/text"
)

func Example() {
	targets, stop := startWorkers() // such as "127.0.0.1:30000" and "127.0.0.1:30001"
	defer stop()

	ctx := context.Background()
	workers, err := pool.Dial(ctx, targets, pool.WithFirstTokenTimeout(30*time.Second))
	if err != nil {
		log.Fatal(err)
	}
	defer workers.Close()

	client, err := text.NewClientOn(ctx, workers) // chat.NewClient(client) adds chat.
	if err != nil {
		log.Fatal(err)
	}
	// This waits for the first worker's calls, and leaves the next one to the second.
	if err := workers.Drain(ctx, targets[0]); err != nil {
		log.Fatal(err)
	}
	result, err := client.Generate(ctx, "Name three colours:", scheduler.Request{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(result.Completions[0].Text)
	// Output: red green blue
}

func startWorkers() (targets []string, stop func()) {
	worker := testserver.Worker{OnGenerate: testserver.Say(testserver.Red, testserver.Green, testserver.Blue, testserver.EOS)}
	archive := testserver.TokenizerArchive(testserver.TokenizerFiles())
	first, second := testserver.TokenizerServer(worker, archive), testserver.TokenizerServer(worker, archive)
	return []string{testserver.Listen(first), testserver.Listen(second)}, func() {
		first.Stop()
		second.Stop()
	}
}
