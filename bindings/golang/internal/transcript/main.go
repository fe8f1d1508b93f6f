// Command transcript makes the same calls of any engine, and prints what came of them as JSON.
// It then holds its connection until its input closes, since hanging up would also free the work.
package main

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"flag"
	"io"
	"log"
	"os"
	"time"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/text"
	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

var (
	target = flag.String("target", "", "host:port")
	folder = flag.String("tokenizer", "", "the model's folder, unless the engine reads and writes text")
	prompt = flag.String("prompt", "", "the text to continue")
	stop   = flag.String("stop", "", "a string that the greedy answer holds")

	several = flag.Int("several", samples, "how many samples a stream that ends early has")
)

const samples = 3

type transcript struct {
	Protocol scheduler.Protocol
	// Streamed holds the text of each sample's events, joined.
	Streamed [samples]string
	Stopped  *text.Result
	Aborted  []*scheduler.Result
}

func main() {
	flag.Parse()
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Minute)
	defer cancel()
	tokens := must(scheduler.Dial(*target))
	found := transcript{Protocol: must(tokens.Protocol(ctx))}
	var options []text.Option
	if *folder != "" {
		options = append(options, text.WithTokenizer(must(tokenizer.Load(*folder))))
	}
	texts := must(text.Dial(ctx, *target, options...))

	greedy := scheduler.Request{
		N: samples, Temperature: scheduler.Ptr(0.0), MaxNewTokens: scheduler.Ptr(8),
		Stop: []string{*stop}, TopLogprobs: 2, PromptLogprobs: true,
	}
	for event, err := range texts.Stream(ctx, *prompt, greedy) {
		found.Streamed[event.Index] += must(event, err).Text
		found.Stopped = event.Result
	}

	long := scheduler.Request{InputIDs: []uint32{1}, MaxNewTokens: scheduler.Ptr(1000), IgnoreEOS: true}
	for _, n := range []int{1, *several} {
		long.N = n
		found.Aborted = append(found.Aborted, abort(ctx, tokens, long))
	}
	for event, err := range tokens.Stream(ctx, long) {
		if must(event, err).Usage.CompletionTokens > samples {
			break
		}
	}

	if err := json.NewEncoder(os.Stdout).Encode(found); err != nil {
		log.Fatal(err)
	}
	must(io.Copy(io.Discard, os.Stdin))
}

// abort ends a request by its id, at its first event.
func abort(ctx context.Context, client *scheduler.Client, request scheduler.Request) (result *scheduler.Result) {
	request.RequestID = rand.Text()
	asked := false
	for event, err := range client.Stream(ctx, request) {
		result = must(event, err).Result
		if !asked {
			asked = true
			must(client.Abort(ctx, request.RequestID))
		}
	}
	return result
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
