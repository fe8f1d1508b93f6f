package schedulertest_test

import (
	"context"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"example.com/sglang-scheduler/bindings/golang/admin"
	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/schedulertest"
)

type (
	rule     = admin.Rule
	load     = admin.ReportedLoad
	params   = sglangpb.SamplingParams
	scenario func(context.Context, *testing.T, *schedulertest.Server)
)

var (
	at     = scheduler.Ptr[int]
	two    = []admin.Output{{Tokens: ids("ab")}, {Tokens: ids("xyz")}}
	number = scheduler.Ptr[float64]
	ping   = []admin.ToolCall{{Name: "ping"}}
	eight  = slices.Repeat(prompts("a"), 8)
)

const pinged = "<tool_call>\n{\"name\": \"ping\", \"arguments\": {}}\n</tool_call>"

// scenarios is what rules mean, on every worker.
var scenarios = map[string]scenario{
	"text ends in EOS":            plays(rule{Text: "ab"}, "0:a 0:b 0:$ 0=ab$/stop($) OK", admin.Finished),
	"text may be empty":           plays(rule{Outputs: []admin.Output{{}}}, "0:$ 0=$/stop($) OK", admin.Finished),
	"text may hold EOS":           plays(rule{Text: "a<|im_end|>b"}, "0=a$/stop($) OK", admin.Finished, unstreamed),
	"tokens are exact":            plays(rule{Tokens: ids("ab")}, "0:a 0:b 0=ab/stop OK", admin.Finished),
	"outputs repeat":              plays(rule{Outputs: two}, "0=ab/stop 1=xyz/stop 2=ab/stop OK", admin.Finished, n(3), unstreamed),
	"the limit applies":           plays(rule{Text: "abc"}, "0:a 0:b 0=ab/length OK", admin.Finished, limit(2)),
	"a limit of 0 applies":        plays(rule{Text: "abc"}, "0=/length OK", admin.Finished, limit(0)),
	"tokens that fill the limit":  plays(rule{Tokens: ids("ab")}, "0=ab/length OK", admin.Finished, limit(2), unstreamed),
	"stop strings apply":          plays(rule{Text: "abcd"}, "0=abc/stop(bc) OK", admin.Finished, unstreamed, sampling(&params{Stop: []string{"x", "bc"}})),
	"stop tokens apply":           plays(rule{Text: "abcd"}, "0=ab/stop(b) OK", admin.Finished, unstreamed, sampling(&params{StopTokenIds: ids("b")})),
	"ignore_eos does not prolong": plays(rule{Text: "ab"}, "0=ab$/stop OK", admin.Finished, unstreamed, sampling(&params{IgnoreEos: true, StopTokenIds: ids("a")})),
	"a constraint does not apply": plays(rule{Text: "ab"}, "0=ab$/stop($) OK", admin.Finished, unstreamed, sampling(&params{Constraint: &sglangpb.SamplingParams_Regex{Regex: "x+"}})),
	"reasoning may be required":   plays(rule{Text: "ab"}, "0=ab$/stop($) OK", admin.Finished, unstreamed, func(r *sglangpb.GenerateRequest) { r.RequireReasoning = true }),
	"a minimum does not prolong":  plays(rule{Text: "abc"}, "0=a/stop(a) OK", admin.Finished, unstreamed, sampling(&params{MinNewTokens: 3, StopTokenIds: ids("a")})),
	"EOS outranks the limit":      plays(rule{Text: "a"}, "0=a$/stop($) OK", admin.Finished, limit(2), unstreamed),
	"a bad request is refused":    plays(rule{Text: "ab"}, "InvalidArgument", admin.Error, sampling(&params{TopP: 2})),

	"a stop string may begin in the prompt's last character": plays(rule{Tokens: ids("\xa9ab")}, "0=\u00a9a/stop(éa) OK", admin.Finished, unstreamed,
		sampling(&params{Stop: []string{"éa"}}), func(r *sglangpb.GenerateRequest) { r.Tokenized.InputIds = ids("caf\xc3") }),

	"a thought comes first":       says(rule{Reasoning: "hm", Text: "a"}, "<think>hm</think>a"),
	"a thought may be all":        says(rule{Reasoning: "hm"}, "<think>hm</think>"),
	"the prompt opens a thought":  says(rule{Reasoning: "hm", Text: "a"}, "hm</think>a", prompt("hi<think>\n")),
	"an open thought is closed":   says(rule{ToolCalls: ping}, "</think>"+pinged, prompt("hi<think>")),
	"a required thought is empty": says(rule{ToolCalls: ping}, "<think></think>"+pinged, func(r *sglangpb.GenerateRequest) { r.RequireReasoning = true }),
	"plain text stays as it is":   says(rule{Text: "a"}, "a", prompt("hi<think>")),
	"calls come last":             says(rule{Text: "a", ToolCalls: slices.Repeat(ping, 2)}, "a"+pinged+"\n"+pinged),
	"forced calls are a list":     says(rule{Text: "a", ToolCalls: slices.Repeat(ping, 2)}, `[{"name": "ping", "parameters": {}}, {"name": "ping", "parameters": {}}]`, schema(`{"type": "array"}`)),
	"a named call is bare JSON":   says(rule{Reasoning: "r", Text: "a", ToolCalls: pingWithA}, `<think>r</think>{"a": null}`, schema(`{"properties": {"a": {}, "b": {}}, "required": ["a"]}`)),
	"so is one without arguments": says(rule{ToolCalls: ping}, `{}`, schema(`{"properties": {}}`)),
	"a missing key forces none":   says(rule{ToolCalls: ping}, pinged, schema(`{"properties": {"a": {}}, "required": ["a"]}`)),
	"an unknown key forces none":  says(rule{ToolCalls: pingWithA}, strings.Replace(pinged, "{}", `{"a": null}`, 1), schema(`{"properties": {"b": {}}}`)),
	"two calls are never bare":    says(rule{ToolCalls: slices.Repeat(ping, 2)}, pinged+"\n"+pinged, schema(`{"properties": {}}`)),
	"another schema forces none":  says(rule{ToolCalls: ping}, pinged, schema(`{"type": "object"}`)),
	"each sample has the markup":  plays(rule{Reasoning: "r", Outputs: []admin.Output{{Text: "a"}, {}}}, "0=<think>r</think>a$/stop($) 1=<think>r</think>$/stop($) OK", admin.Finished, n(2), limit(99), unstreamed),
	"the limit applies to markup": plays(rule{Reasoning: "r"}, "0=<th/length OK", admin.Finished, limit(3), unstreamed),
	"arguments are spelt one way": argumentsAreSpeltAsInPython,

	"chunks":              plays(rule{Text: "abcd", Chunks: []int{2, 0, 1}}, "0:ab 0: 0:c 0:d 0:$ 0=abcd$/stop($) OK", admin.Finished),
	"a chunk too big":     plays(rule{Text: "ab", Chunks: []int{9, 9}}, "0:ab$ 0=ab$/stop($) OK", admin.Finished),
	"interleave":          plays(rule{Outputs: two, Interleave: []int{1, 1, 0, 1, 0}}, "1:x 1:y 0:a 1:z 1=xyz/stop 0:b 0=ab/stop OK", admin.Finished, n(2)),
	"no delay at the end": plays(rule{Tokens: ids("a"), ChunkDelay: time.Hour}, "0:a 0=a/stop OK", admin.Finished),
	"short delays":        plays(rule{Text: "a", Delay: time.Millisecond, ChunkDelay: time.Millisecond}, "0:a 0:$ 0=a$/stop($) OK", admin.Finished),

	"a status at once":          plays(rule{Status: codes.ResourceExhausted}, "ResourceExhausted", admin.Fault),
	"a status of CANCELLED":     plays(rule{Status: codes.Canceled}, "Canceled", admin.Fault),
	"a status after tokens":     plays(rule{Text: "abc", Status: codes.Internal, FailAfterTokens: 2}, "0:a 0:b Internal", admin.Fault),
	"an in-band error":          plays(rule{Text: "abc", Error: 503, Message: "busy", FailAfterTokens: 1}, "0:a error(503,busy) OK", admin.Fault),
	"a cut":                     plays(rule{Text: "abc", CutAfterTokens: at(2)}, "0:a 0:b OK", admin.Fault),
	"a cut at once":             plays(rule{CutAfterTokens: at(0)}, "OK", admin.Fault),
	"a cut within a chunk":      plays(rule{Text: "abcd", Chunks: []int{3}, CutAfterTokens: at(2)}, "0:ab OK", admin.Fault),
	"a cut beyond the output":   plays(rule{Text: "a", CutAfterTokens: at(9)}, "0:a 0:$ OK", admin.Fault),
	"a cut without streaming":   plays(rule{Text: "abc", CutAfterTokens: at(2)}, "OK", admin.Fault, n(2), unstreamed),
	"a cut counts every sample": plays(rule{Outputs: two, Interleave: []int{0, 0, 1, 1}, CutAfterTokens: at(3)}, "0:a 0:b 0=ab/stop 1:x OK", admin.Fault, n(2)),
	"a cut between completes":   plays(rule{Outputs: two, CutAfterTokens: at(3)}, "0=ab/stop OK", admin.Fault, n(2), unstreamed),
	"a cut before a stall":      plays(rule{Text: "abc", CutAfterTokens: at(1), StallAfterTokens: at(2)}, "OK", admin.Fault, unstreamed),
	"a drop":                    plays(rule{Text: "abc", DropAfterTokens: at(2)}, "0:a 0:b Unavailable", admin.Fault),
	"a drop at once":            plays(rule{DropAfterTokens: at(0)}, "Unavailable", admin.Fault),
	"a repeated index":          plays(rule{Tokens: ids("a"), RepeatIndex: at(0)}, "0:a 0=a/stop 0=a/stop OK", admin.Fault),
	"an unknown index":          plays(rule{Tokens: ids("a"), UnknownIndex: at(7)}, "7:a 0:a 0=a/stop OK", admin.Fault),

	"request id":         picks([]rule{{RequestID: "b"}}, []change{id("bb"), id("b")}, -1, 0),
	"prompt":             picks([]rule{{Prompt: "ab"}}, prompts("abc", "ab"), -1, 0),
	"prefix":             picks([]rule{{PromptPrefix: "ab"}}, prompts("cab", "abc"), -1, 0),
	"contains":           picks([]rule{{PromptContains: "ab"}}, prompts("ba", "cabc"), -1, 0),
	"prefix of ids":      picks([]rule{{PromptIDsPrefix: ids("ab")}}, prompts("a", "abc"), -1, 0),
	"nth":                picks([]rule{{Prompt: "a", Nth: 2}}, prompts("a", "b", "a", "a"), -1, -1, 0, -1),
	"times":              picks([]rule{{Times: 2}, {}}, prompts("a", "a", "a"), 0, 0, 1),
	"nth after a win":    picks([]rule{{Times: 1}, {Nth: 2}}, prompts("a", "a", "a"), 0, 1, -1),
	"only unhealthy":     picks([]rule{{Unhealthy: true}, {}}, prompts("a"), 1),
	"only load":          picks([]rule{{Load: load{Waiting: at(1)}}, {}}, prompts("a"), 1),
	"regex":              picks([]rule{{PromptRegex: `(?i)B\d+$`}}, prompts("b1a", "ab12", "b1\n", "b٣"), -1, 0, -1, -1),
	"never and always":   picks([]rule{{Probability: number(0)}, {Probability: number(1)}}, prompts("a", "a"), 1, 1),
	"probability":        picks([]rule{{Probability: number(0.5)}}, eight, 0, -1, -1, 0, -1, -1, 0, -1),
	"a seed and a place": picks([]rule{{Times: 1}, {Probability: number(0.25), Seed: 7}}, eight, 0, 1, -1, 1, -1, -1, -1, -1),
	"a vector":           picks([]rule{{Embedding: []float32{1}}, {}}, prompts("a"), 1),

	"a stall is released":      stallIsReleased,
	"a stall splits a chunk":   stallSplitsAChunk,
	"a stall is aborted":       stallIsAborted,
	"a stall is cancelled":     stallIsCancelled,
	"a delay meets a deadline": delayMeetsDeadline,
	"a chunk delay is aborted": chunkDelayIsAborted,
	"a drop takes other calls": dropTakesOtherCalls,
	"reset":                    resetEmptiesEverything,
	"loads":                    loadsCountOpenCalls,
	"pause":                    pauseHoldsCalls,
	"health":                   healthFollowsTheScript,
	"the journal":              journalHoldsTheRequest,
	"bad rules":                badRulesChangeNothing,
	"logprobs":                 logprobsAreWellFormed,
	"text":                     textWorks,
	"scripted logprobs":        logprobsFollowTheRule,
	"reported load":            loadFollowsTheScript,
}

func TestScenarios(t *testing.T) {
	for worker, start := range workers {
		t.Run(worker, func(t *testing.T) {
			shared := start(t, schedulertest.Options{})
			for _, name := range slices.Sorted(maps.Keys(scenarios)) {
				t.Run(name, func(t *testing.T) {
					ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
					defer cancel()
					server := shared.For(t)
					server.Reset()
					scenarios[name](ctx, t, server)
				})
			}
		})
	}
}

// plays checks one call's transcript and outcome.
func plays(r rule, transcript string, outcome admin.Outcome, changes ...change) scenario {
	return func(ctx context.Context, t *testing.T, server *schedulertest.Server) {
		server.Script(r)
		begin(ctx, t, server, changes...).expect(t, transcript)
		expectOutcomes(t, server, outcome)
	}
}

// picks checks which rule takes each call.
func picks(rules []rule, calls []change, want ...int) scenario {
	return func(ctx context.Context, t *testing.T, server *schedulertest.Server) {
		server.Script(rules...)
		for _, change := range calls {
			begin(ctx, t, server, change, limit(0)).expect(t, "0=/length OK")
		}
		var got []int
		for _, call := range server.WaitFor(admin.Counts{Ended: len(calls)}) {
			got = append(got, call.Rule)
		}
		if !slices.Equal(got, want) {
			t.Errorf("the calls went to rules %v, want %v", got, want)
		}
	}
}

func prompts(texts ...string) (changes []change) {
	for _, text := range texts {
		changes = append(changes, prompt(text))
	}
	return changes
}

func expectOutcomes(t *testing.T, server *schedulertest.Server, want ...admin.Outcome) {
	t.Helper()
	if got := server.WaitFor(admin.Counts{Ended: len(want)}).Outcomes(); !slices.Equal(got, want) {
		t.Errorf("the outcomes are %v, want %v", got, want)
	}
}
