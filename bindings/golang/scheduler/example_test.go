package scheduler_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/fake"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

var exampleWorker = fake.Worker{OnGenerate: func(request *sglangpb.GenerateRequest, stream fake.Stream) error {
	if length := len(request.GetTokenized().GetInputIds()); length > 15 {
		return status.Errorf(codes.InvalidArgument, "the prompt has %d tokens, but the limit is 15", length)
	}
	return fake.Count(request, stream)
}}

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
