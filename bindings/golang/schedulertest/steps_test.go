package schedulertest_test

// The scenarios that take several steps.

import (
	"context"
	"encoding/json"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/admin"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/schedulertest"
	"example.com/sglang-scheduler/bindings/golang/text"
)

func stalledCall(ctx context.Context, t *testing.T, server *schedulertest.Server) call {
	server.Script(rule{Text: "ab", StallAfterTokens: at(1)})
	c := begin(ctx, t, server)
	c.expect(t, "0:a")
	if entry := server.WaitFor(admin.Counts{Arrived: 1, Stalled: 1})[0]; entry.Outcome != admin.Stalled || entry.OutputTokens != 1 {
		t.Errorf("the stalled call is %+v", entry)
	}
	return c
}

func abort(ctx context.Context, t *testing.T, server *schedulertest.Server) {
	if found, err := server.Client().Abort(ctx, "r"); !found {
		t.Fatalf("Abort found nothing: %v", err)
	}
}

func stallIsReleased(ctx context.Context, t *testing.T, server *schedulertest.Server) {
	c := stalledCall(ctx, t, server)
	begin(ctx, t, server).expect(t, "InvalidArgument") // The id is taken.
	server.Script()
	if first, second := server.ReleaseStalls(), server.ReleaseStalls(); first != 1 || second != 0 {
		t.Errorf("released %d and then %d", first, second)
	}
	c.expect(t, "0:b 0:$ 0=ab$/stop($) OK")
	expectOutcomes(t, server, admin.Finished, admin.Error)
}

func stallSplitsAChunk(ctx context.Context, t *testing.T, server *schedulertest.Server) {
	server.Script(rule{Tokens: ids("abcdef"), Chunks: []int{3, 2}, StallAfterTokens: at(1)})
	c := begin(ctx, t, server)
	server.WaitFor(admin.Counts{Stalled: 1})
	server.ReleaseStalls()
	c.expect(t, "0:a 0:bc 0:de 0:f 0=abcdef/stop OK")
}

func stallIsAborted(ctx context.Context, t *testing.T, server *schedulertest.Server) {
	c := stalledCall(ctx, t, server)
	abort(ctx, t, server)
	c.expect(t, "0=a/abort OK")
	expectOutcomes(t, server, admin.Aborted)
}

func stallIsCancelled(ctx context.Context, t *testing.T, server *schedulertest.Server) {
	ctx, cancel := context.WithCancel(ctx)
	stalledCall(ctx, t, server)
	cancel()
	expectOutcomes(t, server, admin.Cancelled)
}

func delayMeetsDeadline(ctx context.Context, t *testing.T, server *schedulertest.Server) {
	server.Script(rule{Delay: time.Hour})
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	begin(ctx, t, server).expect(t, "DeadlineExceeded")
	expectOutcomes(t, server, admin.Deadline)
}

func chunkDelayIsAborted(ctx context.Context, t *testing.T, server *schedulertest.Server) {
	server.Script(rule{Text: "ab", ChunkDelay: time.Hour})
	c := begin(ctx, t, server)
	c.expect(t, "0:a")
	abort(ctx, t, server)
	c.expect(t, "0=a/abort OK")
	expectOutcomes(t, server, admin.Aborted)
}

func dropTakesOtherCalls(ctx context.Context, t *testing.T, server *schedulertest.Server) {
	server.Script(rule{Times: 1, StallAfterTokens: at(0)}, rule{DropAfterTokens: at(0)})
	client, errs := server.Client(), make(chan error, 2)
	generate := func() {
		_, err := client.Generate(ctx, scheduler.Request{InputIDs: ids("hi")})
		errs <- err
	}
	go generate()
	server.WaitFor(admin.Counts{Stalled: 1})
	generate()
	if first, second := <-errs, <-errs; status.Code(first) != codes.Unavailable || status.Code(second) != codes.Unavailable {
		t.Errorf("got %v and %v", first, second)
	}
	expectOutcomes(t, server, admin.Cancelled, admin.Fault)
}

func resetEmptiesEverything(ctx context.Context, t *testing.T, server *schedulertest.Server) {
	c := stalledCall(ctx, t, server)
	server.Reset()
	c.expect(t, "0=a/abort OK")
	begin(ctx, t, server, limit(0)).expect(t, "0=/length OK")
	if journal := server.WaitFor(admin.Counts{Ended: 1}); len(journal) != 1 || journal[0].Number != 1 || journal[0].Rule != -1 {
		t.Errorf("the journal is %+v", journal)
	}
}

func healthFollowsTheScript(ctx context.Context, t *testing.T, server *schedulertest.Server) {
	client, standard := server.Client(), grpc_health_v1.NewHealthClient(testserver.Connect(t, server.Address))
	expect := func(want bool) {
		t.Helper()
		serving := must(standard.Check(ctx, &grpc_health_v1.HealthCheckRequest{})).Status == grpc_health_v1.HealthCheckResponse_SERVING
		if healthy := must(client.Health(ctx)).Healthy; healthy != want || serving != want {
			t.Errorf("healthy is %v and serving is %v, want %v", healthy, serving, want)
		}
	}
	server.Script(rule{Unhealthy: true})
	expect(false)
	server.Script(rule{Times: 1, Unhealthy: true})
	expect(false)
	server.Script(rule{Nth: 1, Unhealthy: true, Tokens: ids("a")})
	expect(true)
	begin(ctx, t, server).expect(t, "0:a 0=a/stop OK")
	expect(false)
	server.Script()
	expect(true)
	expectOutcomes(t, server, admin.Finished)
}

func journalHoldsTheRequest(ctx context.Context, t *testing.T, server *schedulertest.Server) {
	server.Script(rule{Text: "abc", Status: codes.Internal, FailAfterTokens: 2})
	ctx = metadata.AppendToOutgoingContext(ctx, "x-tenant", "blue", "authorization", "secret")
	begin(ctx, t, server, prompt("é")).expect(t, "0:a 0:b Internal")

	got := server.WaitFor(admin.Counts{Ended: 1})[0]
	var request struct {
		Params map[string]any `json:"sampling_params"`
	}
	if err := json.Unmarshal(got.Request, &request); err != nil || request.Params["max_new_tokens"] != 20.0 {
		t.Errorf("the request is %s (%v)", got.Request, err)
	}
	if got.Number != 1 || got.RPC != "Generate" || got.RequestID != "r" || got.Prompt != "é" || !slices.Equal(got.PromptIDs, ids("é")) ||
		got.Message != "a scripted fault" || got.Rule != 0 || got.OutputTokens != 2 ||
		got.Metadata["x-tenant"] != "blue" || got.Metadata["authorization"] != "" {
		t.Errorf("the call is %+v", got)
	}
}

func badRulesChangeNothing(ctx context.Context, t *testing.T, server *schedulertest.Server) {
	server.Script(rule{Tokens: ids("a")})
	for field, bad := range map[string]rule{
		"tokens":           {Tokens: []uint32{259}},
		"outputs":          {Outputs: []admin.Output{{Text: "a"}, {Tokens: ids("a")}}},
		"error":            {Error: 200},
		"status":           {Status: 99},
		"delay_s":          {Delay: -time.Second},
		"message":          {Message: "alone"},
		"cut_after_tokens": {Status: codes.Internal, CutAfterTokens: at(1)},
		"prompt_regex":     {PromptRegex: "(?=a)"},
		"probability":      {Probability: number(math.NaN())},
		"seed":             {Seed: 1},
		"reasoning":        {Reasoning: "a</think>b"},
		"tool_calls":       {ToolCalls: []admin.ToolCall{{Name: "f", Arguments: "[]"}}},
		"logprobs":         {Logprobs: [][]float64{{-1}, {}}},
		"embedding":        {Embedding: []float32{1}, Text: "a"},
		"load":             {Load: load{TokenUsage: number(1.5)}},
	} {
		if err := server.Admin.Script(ctx, rule{}, bad); status.Code(err) != codes.InvalidArgument || !strings.Contains(err.Error(), field) {
			t.Errorf("a bad %s gave %v", field, err)
		}
	}
	begin(ctx, t, server).expect(t, "0:a 0=a/stop OK")
}

func logprobsAreWellFormed(ctx context.Context, t *testing.T, server *schedulertest.Server) {
	server.Script(rule{Text: "abc", Chunks: []int{0, 2}})
	request := scheduler.Request{InputIDs: ids("hi"), N: 2, TopLogprobs: 3, TokenIDsLogprob: ids("a"), PromptLogprobs: true}
	var result *scheduler.Result
	for event, err := range server.Client().Stream(ctx, request) {
		result = must(event, err).Result
	}
	if scores := result.PromptLogprobs; len(scores) != 2 || scores[0].Logprob != nil || *scores[1].Logprob >= 0 || len(scores[1].Top) != 3 {
		t.Errorf("the prompt's logprobs are %+v", scores)
	}
	records := result.Completions[1].Logprobs
	if len(records) != 4 || records[0].Requested[0].Logprob != records[0].Logprob || result.Usage.CompletionTokens != 8 {
		t.Fatalf("the result is %+v", result)
	}
	for _, record := range records {
		if len(record.Top) != 3 || record.Logprob > record.Top[0].Logprob || record.Top[0].Logprob > 0 {
			t.Errorf("a token's logprobs are %+v", record)
		}
	}
}

func textWorks(ctx context.Context, t *testing.T, server *schedulertest.Server) {
	const question = "<|im_start|>¿qué\u00ad tal?\n"
	server.Script(rule{Prompt: question, Text: "très bien 👍. Et toi?"})
	client := must(text.Dial(ctx, server.Address))
	defer client.Close()
	if got := must(client.Generate(ctx, question, scheduler.Request{Stop: []string{"."}})).Completions[0].Text; got != "très bien 👍" {
		t.Errorf("got %q", got)
	}
	if got := server.Journal()[0].PromptIDs; !slices.Equal(got, append([]uint32{257}, ids("¿qué\u00ad tal?\n")...)) {
		t.Errorf("the prompt's ids are %v", got)
	}
	if got := must(server.Client().Protocol(ctx)); got != scheduler.SGLang {
		t.Errorf("the protocol is %s", got)
	}
}

func loadsCountOpenCalls(ctx context.Context, t *testing.T, server *schedulertest.Server) {
	client := server.Client()
	open := func() int {
		load := must(client.Loads(ctx))[0]
		return load.RunningRequests + load.WaitingRequests
	}
	idle := open()
	server.Script(rule{Delay: time.Hour})
	begin(ctx, t, server)
	server.WaitFor(admin.Counts{Arrived: 1})
	if busy := open(); idle != 0 || busy != 1 {
		t.Errorf("the load went from %d to %d", idle, busy)
	}
	if _, err := client.Loads(ctx, "odd"); status.Code(err) != codes.InvalidArgument {
		t.Errorf("an unknown section gave %v", err)
	}
}

func pauseHoldsCalls(ctx context.Context, t *testing.T, server *schedulertest.Server) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	if err := server.Admin.Pause(ctx, "later"); status.Code(err) != codes.InvalidArgument {
		t.Errorf("an unknown mode gave %v", err)
	}
	open := stalledCall(ctx, t, server)
	check(server.Admin.Pause(ctx, admin.Abort))
	open.expect(t, "0=a/abort OK")

	server.Script(rule{Tokens: ids("a")})
	held := begin(ctx, t, server)
	server.WaitFor(admin.Counts{Arrived: 2})
	check(server.Admin.AbortAll(ctx))
	held.expect(t, "0=/abort OK")

	held = begin(ctx, t, server)
	server.WaitFor(admin.Counts{Arrived: 3})
	check(server.Admin.Resume(ctx))
	held.expect(t, "0:a 0=a/stop OK")
}
