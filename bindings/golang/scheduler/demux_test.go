package scheduler_test

import (
	"math"
	"testing"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

type responses = []*sglangpb.GenerateResponse

func TestEveryWayToEndAStreamGivesEachTokenOnce(t *testing.T) {
	for name, script := range map[string]responses{
		"cumulative":                {testserver.Chunk(0, 1, 2, 3), testserver.Chunk(0, 4, 5), testserver.Complete(0, 5, 1, 2, 3, 4, 5)},
		"last step only at the end": {testserver.Chunk(0, 1, 2, 3), testserver.Complete(0, 5, 4, 5)},
		"last step repeated":        {testserver.Chunk(0, 1, 2, 3), testserver.Chunk(0, 4, 5), testserver.Complete(0, 5, 4, 5)},
		"last step counted alone":   {testserver.Chunk(0, 1, 2, 3, 4), testserver.Chunk(0, 5), testserver.Complete(0, 1, 5)},
		"cumulative with more":      {testserver.Chunk(0, 1, 2), testserver.Complete(0, 5, 1, 2, 3, 4, 5)},
		"empty and unknown":         {testserver.Chunk(0), {}, testserver.Chunk(0, 1, 2, 3, 4, 5), testserver.Chunk(0), testserver.Complete(0, 5)},
		"no chunks and no count":    {testserver.Complete(0, 0, 1, 2, 3, 4, 5)},
	} {
		t.Run(name, func(t *testing.T) {
			events, result := stream(t, serve(t, testserver.Respond(script...)), scheduler.Request{InputIDs: prompt, Logprobs: true})
			equal(t, "ids", result.Completions[0].TokenIDs, []uint32{1, 2, 3, 4, 5})
			equal(t, "logprobs", result.Completions[0].Logprobs, records(1, 2, 3, 4, 5))
			equal(t, "count", result.Usage.CompletionTokens, 5)
			for _, event := range events {
				equal(t, "an empty event", len(event.TokenIDs) == 0 && event.Completion == nil, false)
			}
		})
	}
}

func TestUsageCountsThePromptOnceAndNeverFalls(t *testing.T) {
	client := serve(t, testserver.Count)
	request := scheduler.Request{InputIDs: prompt, RequestID: "r", N: 3, MaxNewTokens: scheduler.Ptr(4)}
	events, result := stream(t, client, request)

	equal(t, "usage", result.Usage, scheduler.Usage{PromptTokens: 2, CachedTokens: 1, CompletionTokens: 12})
	total := 0
	for _, event := range events {
		total += len(event.TokenIDs)
		equal(t, "running count", event.Usage.CompletionTokens, total)
	}
	equal(t, "logprobs that nobody asked for", result.Completions[0].Logprobs, nil)
	equal(t, "unstreamed result", generate(t, client, request), result)
}

func TestASampleFinishesWhileAnEarlierOneRuns(t *testing.T) {
	sawFinish := make(chan struct{})
	client := serve(t, func(_ *sglangpb.GenerateRequest, stream testserver.Stream) error {
		stopped := testserver.Complete(1, 2, 64, 0)
		stopped.GetComplete().FinishReason = "stop"
		stopped.GetComplete().MatchedStop = &sglangpb.GenerateComplete_MatchedTokenId{MatchedTokenId: 0}
		testserver.Send(stream, testserver.Chunk(0, 445), testserver.Chunk(1, 64, 0), stopped)
		<-sawFinish
		return testserver.Send(stream, testserver.Chunk(0, 4077), testserver.Complete(0, 2, 445, 4077))
	})
	var result *scheduler.Result
	for event, err := range client.Stream(t.Context(), scheduler.Request{InputIDs: prompt, N: 2}) {
		if err != nil {
			t.Error(err)
		}
		if event.Completion != nil && event.Completion.Index == 1 {
			close(sawFinish)
		}
		result = event.Result
	}
	equal(t, "completions", result.Completions, []scheduler.Completion{
		{Index: 0, TokenIDs: []uint32{445, 4077}, FinishReason: "length"},
		{Index: 1, TokenIDs: []uint32{64, 0}, FinishReason: "stop", MatchedTokenID: scheduler.Ptr[uint32](0)},
	})
}

func TestUnstreamedSamplesAreNumberedByIndexOrElseByArrival(t *testing.T) {
	for name, script := range map[string]responses{
		"all zero":     {testserver.Complete(0, 1, 10), testserver.Complete(0, 1, 11), testserver.Complete(0, 1, 12)},
		"out of order": {testserver.Complete(2, 1, 12), testserver.Complete(0, 1, 10), testserver.Complete(1, 1, 11)},
	} {
		result := generate(t, serve(t, testserver.Respond(script...)), scheduler.Request{InputIDs: prompt, N: 3})
		for index := range 3 {
			equal(t, name, result.Completions[index],
				scheduler.Completion{Index: index, TokenIDs: []uint32{10 + uint32(index)}, FinishReason: "length"})
		}
	}
}

func TestAnyFinishReasonIsPassedOn(t *testing.T) {
	for _, reason := range []string{"abort", "repetition", "stop"} {
		complete := testserver.Complete(0, 0)
		complete.GetComplete().FinishReason = reason
		complete.GetComplete().MatchedStop = &sglangpb.GenerateComplete_MatchedStopStr{MatchedStopStr: "Δ"}
		result := generate(t, serve(t, testserver.Respond(complete)), scheduler.Request{InputIDs: prompt, Logprobs: true})
		equal(t, "sample", result.Completions[0], scheduler.Completion{FinishReason: reason, MatchedStop: "Δ"})
	}
}

func row(id uint32, value float32) *sglangpb.TopLogProbs {
	return &sglangpb.TopLogProbs{TokenIds: []uint32{id}, Values: []float32{value}}
}

func TestPromptLogprobsComeOnceAndTellAbsentFromZero(t *testing.T) {
	scores := &sglangpb.InputLogProbs{
		TokenIds:      []uint32{445, 4077, 4171},
		TokenLogprobs: []*sglangpb.InputTokenLogProb{{}, {Value: scheduler.Ptr[float32](0)}, {Value: scheduler.Ptr[float32](-2)}},
		TopLogprobs:   []*sglangpb.TopLogProbs{{}, row(4077, 0), row(7, -1)},
	}
	chunk, complete, sibling := testserver.Chunk(0, 1), testserver.Complete(0, 1, 1), testserver.Complete(1, 1, 2)
	chunk.GetChunk().InputLogprobs = scores
	complete.GetComplete().InputLogprobs = scores
	sibling.GetComplete().InputLogprobs = scores
	client := serve(t, testserver.Respond(chunk, complete, sibling))

	_, result := stream(t, client, scheduler.Request{InputIDs: scores.TokenIds, N: 2, PromptLogprobs: true})
	equal(t, "prompt logprobs", result.PromptLogprobs, []scheduler.PromptLogprob{
		{TokenID: 445},
		{TokenID: 4077, Logprob: scheduler.Ptr(0.0), Top: []scheduler.Candidate{{TokenID: 4077}}},
		{TokenID: 4171, Logprob: scheduler.Ptr(-2.0), Top: []scheduler.Candidate{{TokenID: 7, Logprob: -1}}},
	})
	_, result = stream(t, client, scheduler.Request{InputIDs: scores.TokenIds, N: 2})
	equal(t, "prompt logprobs that nobody asked for", result.PromptLogprobs, nil)
}

func TestTopRowsAreSortedAndKeepInfinity(t *testing.T) {
	complete := testserver.Complete(0, 1, 8)
	complete.GetComplete().OutputLogprobs.TopLogprobs = []*sglangpb.TopLogProbs{
		{TokenIds: []uint32{8, 9, 4}, Values: []float32{-1, float32(math.Inf(-1)), -0.5}},
	}
	result := generate(t, serve(t, testserver.Respond(complete)), scheduler.Request{InputIDs: prompt, TopLogprobs: 3})
	equal(t, "top", result.Completions[0].Logprobs[0].Top, []scheduler.Candidate{
		{TokenID: 4, Logprob: -0.5}, {TokenID: 8, Logprob: -1}, {TokenID: 9, Logprob: math.Inf(-1)},
	})
}

func TestRequestedRowsLineUpWhenTheCompleteHasThemAll(t *testing.T) {
	chunk, complete := testserver.Chunk(0, 1), testserver.Complete(0, 2, 2)
	chunk.GetChunk().OutputLogprobs.TokenIdsLogprobs = []*sglangpb.TopLogProbs{row(7, -1)}
	complete.GetComplete().OutputLogprobs.TokenIdsLogprobs = []*sglangpb.TopLogProbs{row(7, -1), row(7, -2)}
	request := scheduler.Request{InputIDs: prompt, TokenIDsLogprob: []uint32{7}}
	_, result := stream(t, serve(t, testserver.Respond(chunk, complete)), request)

	want := records(1, 2)
	want[0].Requested = []scheduler.Candidate{{TokenID: 7, Logprob: -1}}
	want[1].Requested = []scheduler.Candidate{{TokenID: 7, Logprob: -2}}
	equal(t, "logprobs", result.Completions[0].Logprobs, want)
}

func TestReadingOnlyThePromptScoresTheNextToken(t *testing.T) {
	complete := testserver.Complete(0, 0)
	complete.GetComplete().OutputLogprobs.TokenIdsLogprobs = []*sglangpb.TopLogProbs{row(7, -3)}
	request := scheduler.Request{InputIDs: prompt, MaxNewTokens: scheduler.Ptr(0), TokenIDsLogprob: []uint32{7}}
	equal(t, "sample", generate(t, serve(t, testserver.Respond(complete)), request).Completions[0], scheduler.Completion{
		FinishReason: "length", NextTokenLogprobs: []scheduler.Candidate{{TokenID: 7, Logprob: -3}},
	})
}
