package scheduler_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

func ExampleClient_Generate() {
	client, err := scheduler.Dial(target) // such as "127.0.0.1:30000"
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	result, err := client.Generate(context.Background(), scheduler.Request{
		InputIDs:     []uint32{15496, 995},
		N:            2,
		MaxNewTokens: scheduler.Ptr(3),
		Temperature:  scheduler.Ptr(0.7),
		Logprobs:     true,
	})
	if err != nil {
		log.Fatal(err)
	}
	for _, sample := range result.Completions {
		fmt.Println(sample.TokenIDs, sample.Logprobs[0].Logprob, sample.FinishReason)
	}
	// Output:
	// [10 11 12] -1.25 length
	// [20 21 22] -2.5 length
}

func ExampleClient_Stream() {
	request := scheduler.Request{InputIDs: []uint32{15496, 995}, MaxNewTokens: scheduler.Ptr(2)}
	for event, err := range client.Stream(context.Background(), request) {
		if err != nil {
			log.Fatal(err)
		}
		for _, id := range event.TokenIDs {
			fmt.Println("sample", event.Index, "token", id)
		}
		if event.Completion != nil {
			fmt.Println("sample", event.Index, "ended:", event.Completion.FinishReason)
		}
	}
	// Output:
	// sample 0 token 10
	// sample 0 token 11
	// sample 0 ended: length
}

func ExampleContextLengthError() {
	_, err := client.Generate(context.Background(), scheduler.Request{InputIDs: make([]uint32, 17)})

	var tooLong *scheduler.ContextLengthError
	if errors.As(err, &tooLong) {
		fmt.Println(status.Code(err), tooLong.PromptTokens, tooLong.Limit)
	}
	// Output:
	// InvalidArgument 17 15
}

func ExampleClient_GenerateMany() {
	requests := []scheduler.Request{
		{InputIDs: []uint32{15496, 995}, MaxNewTokens: scheduler.Ptr(2)},
		{InputIDs: []uint32{445}, TopP: 1.5},
	}
	results, errs := client.GenerateMany(context.Background(), requests, 8)
	for i, result := range results {
		if errs[i] != nil {
			fmt.Println(errs[i])
			continue
		}
		fmt.Println(result.Completions[0].TokenIDs)
	}
	// Output:
	// [10 11]
	// scheduler: invalid request: TopP must be from 0 to 1, got 1.5
}

func ExampleWithProtocol() {
	client, err := scheduler.Dial(target, scheduler.WithProtocol(scheduler.VLLM))
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	fmt.Println(client.Protocol(context.Background()))
	// Output: vllm <nil>
}

func ExampleClient_Score() {
	before := scheduler.Request{InputIDs: []uint32{445, 4077}}
	score, err := client.Score(context.Background(), before, []uint32{4171, 12768})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(score.Logprob, len(score.Tokens), score.IsGreedy)
	// Output:
	// -1 2 true
}

func ExampleClient_Embed() {
	vector, err := client.Embed(context.Background(), scheduler.EmbedRequest{InputIDs: []uint32{15496, 995}})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(vector)
	// Output:
	// [0.6 0.8]
}

func ExampleClient_KVEvents() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	if err := client.WaitUntilReady(ctx); err != nil {
		log.Fatal(err)
	}
	for batch, err := range client.KVEvents(ctx, 0) {
		if err != nil {
			log.Fatal(err)
		}
		for _, event := range batch.Events {
			if block, ok := event.(scheduler.BlockStored); ok {
				fmt.Println("cached", block.TokenIDs)
			}
		}
	}
	// Output:
	// cached [15496 995]
}
