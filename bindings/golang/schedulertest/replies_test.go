package schedulertest_test

// These scenarios cover markup, logprobs, vectors and reported load.

import (
	"context"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/admin"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/schedulertest"
)

var pingWithA = []admin.ToolCall{{Name: "ping", Arguments: `{"a":null}`}}

// says checks the whole of one sample's text, which EOS must follow.
func says(r rule, want string, changes ...change) scenario {
	return func(ctx context.Context, t *testing.T, server *schedulertest.Server) {
		server.Script(r)
		response := must(begin(ctx, t, server, append(changes, unstreamed, limit(999))...).stream.Recv())
		if got := response.GetComplete().GetOutputIds(); !slices.Equal(got, append(ids(want), eos)) {
			t.Errorf("\n got %q\nwant %q", spell(got), spell(ids(want+"$")))
		}
	}
}

func argumentsAreSpeltAsInPython(ctx context.Context, t *testing.T, server *schedulertest.Server) {
	for given, want := range map[string]string{
		` {"b":[1,true ,null],"a":{ }} `:                  `{"b": [1, true, null], "a": {}}`,
		`{"\u00e9":"<&>\/\u2028\ud83d\ude00"}`:            "{\"é\": \"<&>/\u2028😀\"}",
		`{"a":"\"\\\u0008\u000c\n\r\t\u001f\u007f"}`:      `{"a": "\"\\\b\f\n\r\t\u001f` + "\x7f\"}",
		`{"a":[1.50,1E2,-0,-0.0,1e15,1e16,1e-4,0.00001]}`: `{"a": [1.5, 100.0, 0, -0.0, 1000000000000000.0, 1e+16, 0.0001, 1e-05]}`,
		`{"a":123456789012345678901234567890}`:            `{"a": 123456789012345678901234567890}`,
	} {
		calls := []admin.ToolCall{{Name: "ping", Arguments: given}}
		says(rule{ToolCalls: calls}, strings.Replace(pinged, "{}", want, 1))(ctx, t, server)
	}
}

func logprobsFollowTheRule(ctx context.Context, t *testing.T, server *schedulertest.Server) {
	server.Script(rule{Tokens: ids("aaa"), Chunks: []int{2}, Logprobs: [][]float64{{0, -20}, {-0.5}}})
	const certain, unlikely, likely = "a=0.00 [a=0.00 b=-74.63] [z=-74.63]", "a=-20.00 [b=-5.55 c=-5.55] [z=-5.55]", "a=-0.50 [a=-0.50 b=-6.49] [z=-6.49]"
	want := [][]string{{certain, unlikely, certain}, {likely, likely, likely}, {certain, unlikely, certain}}

	request := scheduler.Request{InputIDs: ids("hi"), N: 3, TopLogprobs: 2, TokenIDsLogprob: ids("z")}
	var streamed *scheduler.Result
	for event, err := range server.Client().Stream(ctx, request) {
		streamed = must(event, err).Result
	}
	row := func(candidates []scheduler.Candidate) (words []string) {
		for _, each := range candidates {
			words = append(words, fmt.Sprintf("%c=%.2f", each.TokenID, each.Logprob))
		}
		return words
	}
	for _, result := range []*scheduler.Result{streamed, must(server.Client().Generate(ctx, request))} {
		got := make([][]string, len(result.Completions))
		for i, completion := range result.Completions {
			for _, each := range completion.Logprobs {
				got[i] = append(got[i], fmt.Sprintf("%c=%.2f %v %v", each.TokenID, each.Logprob, row(each.Top), row(each.Requested)))
			}
		}
		if !reflect.DeepEqual(got, want) {
			t.Errorf("\n got %q\nwant %q", got, want)
		}
	}

	server.Script(rule{Logprobs: [][]float64{{-2}}})
	request = scheduler.Request{InputIDs: ids("hi"), TopLogprobs: 1, MaxNewTokens: at(1)}
	if got := must(server.Client().Generate(ctx, request)).Completions[0].Logprobs[0].Logprob; got != -2 {
		t.Errorf("a token that no rule dictated has the logprob %v", got)
	}
}

func loadFollowsTheScript(ctx context.Context, t *testing.T, server *schedulertest.Server) {
	client := server.Client()
	expectWaiting := func(want int) {
		t.Helper()
		if got := must(client.Loads(ctx))[0]; got.WaitingRequests != want || got.RunningRequests != 0 {
			t.Errorf("the load is %+v, want %d waiting", got, want)
		}
	}
	server.Script(
		rule{Load: load{Running: at(192), Waiting: at(9), WaitingTokens: at(70), TokenUsage: number(0.3), TokensPerSecond: number(12.5)}},
		rule{Load: load{Waiting: at(1)}},
		rule{Prompt: "calm", Load: load{Waiting: at(2)}},
	)
	got := must(client.Loads(ctx, "core"))[0]
	if got.RunningRequests != 192 || got.WaitingRequests != 9 || got.WaitingUncachedTokens != 70 || got.TokenUsage != 0.3 ||
		got.UsedTokens != int(0.3*float64(got.MaxTotalTokens)) || got.TokensPerSecond != 12.5 || got.Utilization != 0.75 {
		t.Errorf("the load is %+v", got)
	}
	begin(ctx, t, server, prompt("calm"), limit(0)).expect(t, "0=/length OK")
	expectWaiting(2)
	server.Script(rule{Probability: number(1), Load: load{Waiting: at(3)}})
	expectWaiting(0)
}

func TestFixtureEmbedsAsARuleSays(t *testing.T) {
	onEach(t, with("--is-embedding"), func(t *testing.T, server *schedulertest.Server) {
		want := []float32{0.1, -3, math.SmallestNonzeroFloat32}
		server.Script(rule{Reasoning: "a"}, rule{ToolCalls: ping}, rule{Logprobs: [][]float64{{0}}}, rule{Prompt: "a", Embedding: want})
		embed := func(text string) []float32 {
			return must(server.Client().Embed(t.Context(), scheduler.EmbedRequest{InputIDs: ids(text)}))
		}
		if got, other := embed("a"), embed("b"); !slices.Equal(got, want) || len(other) != 32 {
			t.Errorf("got %v and %v", got, other)
		}
	})
}

func TestRulesHaveLimits(t *testing.T) {
	onEach(t, schedulertest.Options{}, func(t *testing.T, server *schedulertest.Server) {
		for excess, want := range []codes.Code{codes.OK, codes.InvalidArgument} {
			nested := strings.Repeat(`{"a":`, 64+excess) + "1" + strings.Repeat("}", 64+excess)
			for name, r := range map[string]rule{
				"a pattern": {PromptRegex: strings.Repeat("a", 4096+excess)},
				"a name":    {ToolCalls: []admin.ToolCall{{Name: strings.Repeat("a", 128+excess)}}},
				"nesting":   {ToolCalls: []admin.ToolCall{{Name: "f", Arguments: nested}}},
				"a logprob": {Logprobs: [][]float64{{float64(-10_000 - excess)}}},
				"a load":    {Load: load{Waiting: at(1e9 + excess)}},
			} {
				if err := server.Admin.Script(t.Context(), r); status.Code(err) != want {
					t.Errorf("%s, %d over its limit, gave %v", name, excess, err)
				}
			}
		}
	})
}
