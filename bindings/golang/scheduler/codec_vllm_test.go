package scheduler_test

import (
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/gen/vllm"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

func vllmReplies(t *testing.T, texts ...string) (replies []proto.Message) {
	for _, text := range texts {
		replies = append(replies, parse(t, &vllmpb.GenerateResponse{}, text))
	}
	return replies
}

func TestVLLMGetsRequestsInItsOwnTerms(t *testing.T) {
	greedy := scheduler.Ptr(0.0)
	for want, request := range map[string]scheduler.Request{
		`"n": 1, "max_tokens": 128, "temperature": 0`:             {Temperature: greedy, TopK: -1},
		`"n": 3, "max_tokens": 128, "temperature": 1, "top_k": 1`: {Temperature: greedy, N: 3},
		`"n": 1, "temperature": 1, "seed": 0, "grammar": "g", "stop": ["a"], "stop_token_ids": [15496, 995]`: {
			MaxNewTokens: scheduler.Ptr(scheduler.UntilContextFull), Seed: scheduler.Ptr(0), EBNF: "g", Stop: []string{"a"}, StopTokenIDs: prompt,
		},
		`"n": 1, "max_tokens": 128, "temperature": 1, "ignore_eos": true, "logprobs": 0, "logit_bias": {"4": 2}`: {
			IgnoreEOS: true, StopTokenIDs: prompt, Logprobs: true, LogitBias: map[uint32]float64{4: 2},
		},
		`"n": 1, "max_tokens": 1, "temperature": 1, "logprobs": 3, "prompt_logprobs": 3`: {
			MaxNewTokens: scheduler.Ptr(0), TopLogprobs: 2, PromptLogprobs: true,
		},
		`"n": 1, "max_tokens": 128, "temperature": 1, "logprobs": 20`: {TopLogprobs: 20},
	} {
		client, requests := capturing(t, scheduler.VLLM, "Generate")
		request.InputIDs = prompt
		_, err := client.Generate(t.Context(), request)
		as[*scheduler.IncompleteStreamError](t, err)
		wantRequest(t, <-requests, parse(t, &vllmpb.GenerateRequest{}, `{"tokenized": {"input_ids": [15496, 995]},
			"sampling_params": {"top_p": 1, "repetition_penalty": 1, "spaces_between_special_tokens": true, `+want+`}}`))
	}
}

func TestVLLMsStreamCountsEachTokenOnceAndItsRowsAreTheBest(t *testing.T) {
	const lastStep = `"completion_tokens": 1, "prompt_tokens": 2, "output_logprobs": {"token_ids": [6], "token_logprobs": [-1],
		"top_logprobs": [{"token_ids": [6, 1, 2], "values": [-1, -2, -3]}]}`
	client, _ := capturing(t, scheduler.VLLM, "Generate", vllmReplies(t,
		`{"chunk": {"token_ids": [5], "completion_tokens": 1, "output_logprobs": {"token_ids": [5], "token_logprobs": [-9],
			"top_logprobs": [{"token_ids": [5, 1, 2], "values": [-9, -1, -2]}]}}}`,
		`{"chunk": {"token_ids": [6], `+lastStep+`}}`,
		`{"complete": {"output_ids": [6], "finish_reason": "stop", `+lastStep+`}}`,
	)...)
	_, result := stream(t, client, scheduler.Request{InputIDs: prompt, TopLogprobs: 2})
	equal(t, "usage", result.Usage, scheduler.Usage{PromptTokens: 2, CompletionTokens: 2})
	equal(t, "sample", result.Completions[0], scheduler.Completion{
		TokenIDs: []uint32{5, 6}, FinishReason: "stop", MatchedTokenID: proto.Uint32(6),
		Logprobs: []scheduler.TokenLogprob{
			{TokenID: 5, Logprob: -9, Top: []scheduler.Candidate{{TokenID: 1, Logprob: -1}, {TokenID: 2, Logprob: -2}}},
			{TokenID: 6, Logprob: -1, Top: []scheduler.Candidate{{TokenID: 6, Logprob: -1}, {TokenID: 1, Logprob: -2}}},
		},
	})
}

func TestVLLMScoresTheContinuationOutOfTheWholePrompt(t *testing.T) {
	client, _ := capturing(t, scheduler.VLLM, "Generate", vllmReplies(t, `{"complete": {
		"output_ids": [9], "completion_tokens": 1, "finish_reason": "length", "input_logprobs": {
		"token_ids": [15496, 995, 7], "token_logprobs": [{}, {"value": -8}, {"value": -3}],
		"top_logprobs": [{}, {"token_ids": [995, 1], "values": [-8, -1]}, {"token_ids": [7, 2], "values": [-3, -2]}]}}}`)...)
	score, err := client.Score(t.Context(), scheduler.Request{InputIDs: prompt}, []uint32{7})
	check(t, err)
	equal(t, "score", score, scheduler.Score{Logprob: -3, Tokens: []scheduler.TokenLogprob{
		{TokenID: 7, Logprob: -3, Top: []scheduler.Candidate{{TokenID: 2, Logprob: -2}}},
	}})
}

func TestVLLMsFailedSampleIsAnError(t *testing.T) {
	client, _ := capturing(t, scheduler.VLLM, "Generate", vllmReplies(t, `{"complete": {"finish_reason": "error"}}`)...)
	_, err := client.Generate(t.Context(), scheduler.Request{InputIDs: prompt})
	equal(t, "code", as[*scheduler.ServerError](t, err).Code, codes.Internal)
}

func TestVLLMGetsImagesIfItReadsThem(t *testing.T) {
	requests := make(chan []byte, 1)
	generate(t, speaking(t, scheduler.VLLM, testserver.Answers{
		"GetServerInfo": replying(&vllmpb.GetServerInfoResponse{MmProcessor: "inprocess"}),
		"Generate":      {Requests: requests, Replies: vllmReplies(t, `{"complete": {}}`)},
	}), scheduler.Request{InputIDs: prompt, Images: []scheduler.Image{{Data: []byte("a")}}})
	var sent vllmpb.GenerateRequest
	check(t, proto.Unmarshal(<-requests, &sent))
	equal(t, "URL", sent.MediaRefs.Items[0].Url, "data:;base64,YQ==")
}

func TestVLLMsOtherRPCs(t *testing.T) {
	ctx, aborts := t.Context(), make(chan []byte, 1)
	client := speaking(t, scheduler.VLLM, testserver.Answers{
		"Embed":         replying(&vllmpb.EmbedResponse{Embedding: []float32{2}}),
		"GetModelInfo":  replying(&vllmpb.GetModelInfoResponse{VocabSize: 50257, MaxContextLength: 16, EosTokenIds: []int32{8}}),
		"GetServerInfo": replying(&vllmpb.GetServerInfoResponse{BlockSize: 16}),
		"GetLoads":      replying(&vllmpb.GetLoadsResponse{Loads: []*vllmpb.SchedulerLoad{{NumWaitingUncachedTokens: 4}}}),
		"Abort":         {Requests: aborts, Replies: []proto.Message{&vllmpb.AbortResponse{}}},
		"FlushCache":    {Status: status.Error(codes.DeadlineExceeded, "busy")},
	})
	value := func(value any, err error) any {
		check(t, err)
		return value
	}
	equal[any](t, "vector", value(client.Embed(ctx, scheduler.EmbedRequest{InputIDs: prompt})), []float32{2})
	unsegmented := scheduler.EmbedRequest{InputIDs: prompt, Segments: []int32{0, 0}}
	equal[any](t, "vector of one segment", value(client.Embed(ctx, unsegmented)), []float32{2})
	equal[any](t, "model", value(client.ModelInfo(ctx)), scheduler.ModelInfo{VocabSize: 50257, MaxContextLength: 16, EOSTokenIDs: []int32{8}})
	equal[any](t, "block size", value(client.ServerInfo(ctx)).(scheduler.ServerInfo).ServerArgs["block_size"], 16.0)
	equal[any](t, "loads", value(client.Loads(ctx)), []scheduler.Load{{WaitingUncachedTokens: 4}})
	equal[any](t, "flushed", value(client.FlushCache(ctx, time.Second)), false)
	equal[any](t, "aborted", value(client.Abort(ctx, "job")), true)
	wantRequest(t, <-aborts, &vllmpb.AbortRequest{RequestIds: []string{"job"}})

	failure := func(_ any, err error) error { return err }
	for option, err := range map[string]error{
		"Pair":                   failure(client.Embed(ctx, scheduler.EmbedRequest{Pair: &[2]string{"q", "d"}})),
		"Segments":               failure(client.Embed(ctx, scheduler.EmbedRequest{InputIDs: prompt, Segments: []int32{0, 1}})),
		"ProfileOptions":         failure(client.StartProfile(ctx, scheduler.ProfileOptions{NumSteps: 1})),
		"Temperature":            failure(client.Generate(ctx, scheduler.Request{InputIDs: prompt, Temperature: scheduler.Ptr(0.001)})),
		"include":                failure(client.Loads(ctx, "memory")),
		"LoadLoRAAdapter":        client.LoadLoRA(ctx, scheduler.LoRA{ID: "a"}),
		"UnloadLoRAAdapter":      client.UnloadLoRA(ctx, "a"),
		"ListLoadedLoRAAdapters": failure(client.ListLoRAs(ctx)),
	} {
		wantUnsupported(t, err, option, scheduler.VLLM)
	}
}

func TestTensorsReachVLLMInItsOwnMessage(t *testing.T) {
	const places = `"im_token_id": 9, "mm_placeholders": [{"offset": 1, "length": 2}]`
	inputs := func(field string) string {
		tensor := `{"` + field + `": "YQ==", "shape": [1], "dtype": "uint8"}`
		return `{"pixel_values": ` + tensor + `, "model_specific_tensors": {"grid": ` + tensor + `}, ` + places + `}`
	}
	client, requests := capturing(t, scheduler.VLLM, "Generate")
	extra := &sglangpb.GenerateRequest{MmInputs: &sglangpb.MultimodalInputs{}}
	parse(t, extra.MmInputs, inputs("data"))
	_, err := client.Generate(t.Context(), scheduler.Request{InputIDs: prompt, Extra: extra})
	as[*scheduler.IncompleteStreamError](t, err)
	var got vllmpb.GenerateRequest
	check(t, proto.Unmarshal(<-requests, &got))
	if want := parse(t, &vllmpb.MultimodalInputs{}, inputs("inline")); !proto.Equal(got.MmInputs, want) {
		t.Errorf("got %v", got.MmInputs)
	}
}
