package main

import (
	"io"
	"math"
	"strings"
	"testing"

	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

func TestItPrintsTokensAsTheyComeAndThenASummary(t *testing.T) {
	target := testserver.Serve(t, testserver.Worker{OnGenerate: testserver.Count}.Server())
	args, err := parseArguments([]string{"-target", target, "-ids", "1, 2", "-max-new-tokens", "1"}, io.Discard)
	if err != nil {
		t.Fatal(err)
	}
	var out strings.Builder
	if err := run(t.Context(), args, &out); err != nil {
		t.Fatal(err)
	}
	const want = `sample 0  token     10  logprob  -1.250  top
sample 1  token     20  logprob  -2.500  top
sample 2  token     30  logprob  -3.750  top

sample 0: [10], logprob -1.250, finish reason "length"
sample 1: [20], logprob -2.500, finish reason "length"
sample 2: [30], logprob -3.750, finish reason "length"
2 prompt tokens (1 cached), 3 completion tokens
`
	if out.String() != want {
		t.Errorf("got:\n%s", out.String())
	}
}

func TestJSONIsStrictEvenWithInfinity(t *testing.T) {
	var out strings.Builder
	err := printJSON(&out, &scheduler.Result{
		RequestID: "r",
		Completions: []scheduler.Completion{{
			TokenIDs: []uint32{4}, FinishReason: "stop", MatchedTokenID: scheduler.Ptr[uint32](4),
			Logprobs: []scheduler.TokenLogprob{{TokenID: 4, Top: []scheduler.Candidate{{TokenID: 5, Logprob: math.Inf(-1)}}}},
		}},
		PromptLogprobs: []scheduler.PromptLogprob{{TokenID: 1}},
		Usage:          scheduler.Usage{PromptTokens: 1, CompletionTokens: 1},
	})
	const want = `{"completions":[{"finish_reason":"stop","index":0,` +
		`"logprobs":[{"logprob":0,"token_id":4,"top":[[5,null]]}],"matched_stop":4,"token_ids":[4]}],` +
		`"prompt_logprobs":[{"logprob":null,"token_id":1,"top":[]}],"request_id":"r",` +
		`"usage":{"cached_tokens":0,"completion_tokens":1,"prompt_tokens":1}}` + "\n"
	if err != nil || out.String() != want {
		t.Errorf("got %s, %v", out.String(), err)
	}
}

func TestBadArgumentsAreExplained(t *testing.T) {
	for line, want := range map[string]string{
		"-json":     "give the prompt",
		"-ids 1 2":  "give the prompt",
		"-ids 1,-2": `"-2" is not a token id`,
	} {
		var stderr strings.Builder
		if _, err := parseArguments(strings.Fields(line), &stderr); err == nil || !strings.Contains(stderr.String(), want) {
			t.Errorf("%s: got %v, and printed %q", line, err, stderr.String())
		}
	}
}
