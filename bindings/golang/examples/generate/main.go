// Generate streams three samples with logprobs from a worker.
//
//	go run ./examples/generate -target 127.0.0.1:30000 -ids 1,2,3
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strconv"
	"strings"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

type arguments struct {
	target        string
	protocol      string
	asJSON, whole bool
	request       scheduler.Request
}

func main() {
	args, err := parseArguments(os.Args[1:], os.Stderr)
	if errors.Is(err, flag.ErrHelp) {
		return
	}
	if err != nil {
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	if err := run(ctx, args, os.Stdout); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args arguments, out io.Writer) error {
	client, err := scheduler.Dial(args.target, scheduler.WithProtocol(scheduler.Protocol(args.protocol)))
	if err != nil {
		return err
	}
	defer client.Close()

	result, err := generate(ctx, client, args, out)
	if err != nil {
		return err
	}
	if args.asJSON {
		return printJSON(out, result)
	}
	printSummary(out, result)
	return nil
}

func generate(ctx context.Context, client *scheduler.Client, args arguments, out io.Writer) (*scheduler.Result, error) {
	if args.whole {
		return client.Generate(ctx, args.request)
	}
	var result *scheduler.Result
	for event, err := range client.Stream(ctx, args.request) {
		if err != nil {
			return nil, err
		}
		if !args.asJSON {
			printEvent(out, event)
		}
		result = event.Result // Only the last event has a result.
	}
	return result, nil
}

// parseArguments explains any error on stderr itself.
func parseArguments(words []string, stderr io.Writer) (arguments, error) {
	args := arguments{request: scheduler.Request{TopLogprobs: 2, PromptLogprobs: true}}
	request := &args.request

	flags := flag.NewFlagSet("generate", flag.ContinueOnError)
	flags.SetOutput(stderr)
	flags.StringVar(&args.target, "target", "127.0.0.1:30000", "the worker's `address`")
	flags.StringVar(&args.protocol, "protocol", "", "the worker's protocol, by `name`; the default detects it")
	flags.IntVar(&request.N, "n", 3, "the `number` of samples")
	flags.BoolVar(&args.whole, "no-stream", false, "wait for the whole samples")
	flags.BoolVar(&args.asJSON, "json", false, "print only the final result, as one JSON object")
	request.Temperature = flags.Float64("temperature", 1, "0 is greedy")
	request.MaxNewTokens = flags.Int("max-new-tokens", 8, "the most tokens per sample; -1 fills the context")
	flags.BoolFunc("no-logprobs", "ask for none, as sglang 0.5.3rc0 needs", func(text string) error {
		none, err := strconv.ParseBool(text)
		if none {
			request.TopLogprobs, request.PromptLogprobs = 0, false
		}
		return err
	})
	flags.Func("seed", "a `number` that makes the samples repeatable", func(text string) error {
		seed, err := strconv.Atoi(text)
		request.Seed = &seed
		return err
	})
	flags.Func("ids", "the prompt's token `ids`, such as 1,2,3 (required)", func(text string) (err error) {
		request.InputIDs, err = parseIDs(text)
		return err
	})
	if err := flags.Parse(words); err != nil {
		return args, err
	}
	if len(request.InputIDs) == 0 || flags.NArg() > 0 {
		err := errors.New("give the prompt as one list, such as -ids 1,2,3")
		fmt.Fprintln(stderr, err)
		return args, err
	}
	return args, nil
}

func parseIDs(text string) ([]uint32, error) {
	var ids []uint32
	for word := range strings.SplitSeq(text, ",") {
		id, err := strconv.ParseUint(strings.TrimSpace(word), 10, 32)
		if err != nil {
			return nil, fmt.Errorf("%q is not a token id", word)
		}
		ids = append(ids, uint32(id))
	}
	return ids, nil
}
