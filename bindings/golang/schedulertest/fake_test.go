package schedulertest_test

import (
	"errors"
	"math"
	"strings"
	"testing"

	"go.uber.org/goleak"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/admin"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/schedulertest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestTheFakeRecitesTheAlphabet(t *testing.T) {
	server := schedulertest.Fake(t)
	begin(t.Context(), t, server, n(2), limit(2)).expect(t, "0:a 1:b 0:b 0=ab/length 1:c 1=bc/length OK")
	everyTwo := sampling(&params{StreamInterval: scheduler.Ptr[int32](2)})
	begin(t.Context(), t, server, limit(4), everyTwo).expect(t, "0:a 0:bc 0:d 0=abcd/length OK")
}

func TestTheFakesContextIsFinite(t *testing.T) {
	client := schedulertest.Fake(t).Client()
	request := scheduler.Request{InputIDs: make([]uint32, 16381), MaxNewTokens: scheduler.Ptr(scheduler.UntilContextFull)}
	if got := must(client.Generate(t.Context(), request)).Usage.CompletionTokens; got != 3 {
		t.Errorf("got %d tokens", got)
	}
	_, err := client.Generate(t.Context(), scheduler.Request{InputIDs: make([]uint32, 16384)})
	if tooLong := new(scheduler.ContextLengthError); !errors.As(err, &tooLong) || tooLong.Limit != 16383 {
		t.Errorf("got %v", err)
	}
}

func TestTheFakesLogprobsAreADistribution(t *testing.T) {
	request := scheduler.Request{InputIDs: ids("hi"), TopLogprobs: 259, MaxNewTokens: scheduler.Ptr(1)}
	total := 0.0
	for _, candidate := range must(schedulertest.Fake(t).Client().Generate(t.Context(), request)).Completions[0].Logprobs[0].Top {
		total += math.Exp(candidate.Logprob)
	}
	if math.Abs(total-1) > 1e-5 {
		t.Errorf("the probabilities add up to %v", total)
	}
}

func TestTheFakeRefusesByNameWhatNeedsAModel(t *testing.T) {
	client := schedulertest.Fake(t).Client()
	for field, request := range map[string]scheduler.Request{
		"regex":                {Regex: "a+"},
		"logit_bias":           {LogitBias: map[uint32]float64{1: 1}},
		"lora_id":              {LoRAID: "x"},
		"return_hidden_states": {HiddenStates: true},
		"custom_params":        {CustomParams: map[string]any{"x": 1}},
	} {
		request.InputIDs = ids("hi")
		if _, err := client.Generate(t.Context(), request); status.Code(err) != codes.InvalidArgument || !strings.Contains(err.Error(), field) {
			t.Errorf("%s gave %v", field, err)
		}
	}
	if _, err := client.Embed(t.Context(), scheduler.EmbedRequest{Pair: &[2]string{"a", "b"}}); err == nil {
		t.Error("the fake scored a pair")
	}
}

func TestTheFakesJournalIsBounded(t *testing.T) {
	server := schedulertest.Fake(t)
	requests := make([]scheduler.Request, 1030)
	for i := range requests {
		requests[i] = scheduler.Request{InputIDs: ids("hi"), MaxNewTokens: scheduler.Ptr(0)}
	}
	server.Client().GenerateMany(t.Context(), requests, 8)
	if journal := server.WaitFor(admin.Counts{Ended: 1030}); len(journal) != 1024 || journal[0].Number != 7 {
		t.Errorf("it holds %d calls from number %d", len(journal), journal[0].Number)
	}
}
