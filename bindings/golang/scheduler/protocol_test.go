package scheduler_test

import (
	"errors"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	rc2pb "example.com/sglang-scheduler/bindings/golang/gen/sglang_0_5_3rc2"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

func speaking(t *testing.T, protocol scheduler.Protocol, answers testserver.Answers) *scheduler.Client {
	return dial(t, testserver.Serve(t, answers.Server()), scheduler.WithProtocol(protocol))
}

func replying(replies ...proto.Message) testserver.Answer { return testserver.Answer{Replies: replies} }

// capturing returns a client whose worker answers method with replies, and the requests that it gets.
func capturing(t *testing.T, protocol scheduler.Protocol, method string, replies ...proto.Message) (*scheduler.Client, <-chan []byte) {
	requests := make(chan []byte, 8)
	return speaking(t, protocol, testserver.Answers{method: {Requests: requests, Replies: replies}}), requests
}

func wantUnsupported(t *testing.T, err error, option string, protocol scheduler.Protocol) {
	t.Helper()
	refusal := as[*scheduler.UnsupportedError](t, err)
	equal(t, "option", refusal.Option, option)
	equal(t, "protocol", refusal.Protocol, protocol)
	equal(t, err.Error(), strings.Contains(err.Error(), option) && strings.Contains(err.Error(), string(protocol)), true)
	equal(t, "matches ErrUnsupported", errors.Is(err, errors.ErrUnsupported), true)
}

func TestAnOptionThatWouldBeLostIsRefusedBeforeItIsSent(t *testing.T) {
	type protocols = []scheduler.Protocol
	type extra = sglangpb.GenerateRequest
	old, vllm := protocols{scheduler.SGLang056, scheduler.SGLang053RC2}, protocols{scheduler.VLLM}
	sglangs := append(protocols{scheduler.SGLangSMG}, old...)
	all, allButSMG := append(vllm, sglangs...), append(vllm, old...)
	for option, test := range map[string]struct {
		request scheduler.Request
		lacking protocols
	}{
		"Seed":                      {scheduler.Request{Seed: scheduler.Ptr(0)}, sglangs},
		"Priority":                  {scheduler.Request{Priority: 1}, all},
		"CacheSalt":                 {scheduler.Request{CacheSalt: "a"}, all},
		"Images":                    {scheduler.Request{Images: []scheduler.Image{{Data: []byte("a")}}}, all},
		"InputEmbeds":               {scheduler.Request{InputEmbeds: [][]float32{{1}, {2}}}, all},
		"LogitProcessor":            {scheduler.Request{LogitProcessor: "a"}, all},
		"HiddenStates":              {scheduler.Request{HiddenStates: true}, all},
		"RepetitionPenalty":         {scheduler.Request{RepetitionPenalty: 1.1}, old},
		"TokenIDsLogprob":           {scheduler.Request{TokenIDsLogprob: prompt}, allButSMG},
		"RequireReasoning":          {scheduler.Request{RequireReasoning: true}, allButSMG},
		"LoRAID":                    {scheduler.Request{LoRAID: "a"}, vllm},
		"StreamInterval":            {scheduler.Request{StreamInterval: 2}, vllm},
		"CustomParams":              {scheduler.Request{CustomParams: object{"a": 1}}, vllm},
		"Temperature":               {scheduler.Request{Temperature: scheduler.Ptr(2.5)}, vllm},
		"TopLogprobs":               {scheduler.Request{TopLogprobs: 21}, vllm},
		"Stop":                      {scheduler.Request{Stop: strings.Fields("a b c d e")}, vllm},
		"StopTokenIDs":              {scheduler.Request{StopTokenIDs: make([]uint32, 129)}, vllm},
		"Extra.DataParallelRank":    {scheduler.Request{Extra: &extra{DataParallelRank: proto.Int32(0)}}, sglangs},
		"Extra.DisaggregatedParams": {scheduler.Request{Extra: &extra{DisaggregatedParams: &sglangpb.DisaggregatedParams{}}}, vllm},
		"Extra.MmInputs":            {scheduler.Request{Extra: &extra{MmInputs: &sglangpb.MultimodalInputs{PixelValues: &sglangpb.TensorData{}}}}, old},
	} {
		test.request.InputIDs = prompt
		for _, protocol := range test.lacking {
			client, requests := capturing(t, protocol, "Generate")
			_, err := client.Generate(t.Context(), test.request)
			wantUnsupported(t, err, option, protocol)
			equal(t, "requests sent", len(requests), 0)
		}
	}
}

func TestAMissingRPCIsUnsupportedAndKeepsItsCode(t *testing.T) {
	client := speaking(t, scheduler.SGLang053RC2, nil)
	_, loadsErr := client.Loads(t.Context())
	_, archiveErr := client.TokenizerArchive(t.Context())
	for method, err := range map[string]error{"GetLoads": loadsErr, "GetTokenizer": archiveErr} {
		wantUnsupported(t, err, method, scheduler.SGLang053RC2)
		equal(t, "code", status.Code(err), codes.Unimplemented)
	}
}

func TestKVEventsAreNotResumedWhereTheStartMayBeIgnored(t *testing.T) {
	var failure error
	for _, failure = range speaking(t, scheduler.SGLangSMG, nil).KVEvents(t.Context(), 5) {
	}
	wantUnsupported(t, failure, "after", scheduler.SGLangSMG)
}

func TestRC2GetsItsOwnNumbersAndNoZeroThatItWouldRewrite(t *testing.T) {
	client, requests := capturing(t, scheduler.SGLang053RC2, "Generate", testserver.Complete(0, 1, 7), testserver.Complete(0, 1, 8))
	result := generate(t, client, scheduler.Request{
		InputIDs: prompt, N: 2, Temperature: scheduler.Ptr(0.0), MaxNewTokens: scheduler.Ptr(scheduler.UntilContextFull),
		MinNewTokens: 5, IgnoreEOS: true,
	})
	equal(t, "the second sample", result.Completions[1].TokenIDs, []uint32{8})
	wantRequest(t, <-requests, parse(t, &rc2pb.GenerateRequest{}, `{
		"tokenized": {"input_ids": [15496, 995]}, "logprob_start_len": -1, "sampling_params": {
		"temperature": 1, "top_k": 1, "top_p": 1, "repetition_penalty": 1, "max_new_tokens": 1073741824,
		"skip_special_tokens": true, "spaces_between_special_tokens": true, "n": 2, "min_new_tokens": 5,
		"ignore_eos": true}}`))
}

func TestRC2ReadsAPromptByMakingOneTokenThatIsDropped(t *testing.T) {
	end := testserver.Complete(0, 1, 7)
	end.GetComplete().FinishReason = "stop"
	client, requests := capturing(t, scheduler.SGLang053RC2, "Generate", end)
	result := generate(t, client, scheduler.Request{InputIDs: prompt, MaxNewTokens: scheduler.Ptr(0), Logprobs: true})
	equal(t, "samples", result.Completions, []scheduler.Completion{{FinishReason: "length"}})
	equal(t, "tokens", result.Usage.CompletionTokens, 0)
	var sent rc2pb.GenerateRequest
	check(t, proto.Unmarshal(<-requests, &sent))
	equal(t, "limit", sent.SamplingParams.GetMaxNewTokens(), 1)
}

func TestRC2sHealthCheckGetsAPrompt(t *testing.T) {
	client, requests := capturing(t, scheduler.SGLang053RC2, "HealthCheck", &rc2pb.HealthCheckResponse{Healthy: true})
	check(t, client.WaitUntilReady(t.Context()))
	wantRequest(t, <-requests, parse(t, &rc2pb.HealthCheckRequest{}, `{"tokenized": {"input_ids": [0]}}`))
}

func bareAbort() *sglangpb.GenerateResponse {
	end := testserver.Complete(0, 0)
	end.GetComplete().FinishReason = "abort"
	return end
}

func TestAnAbortThatNobodyAskedForIsARefusal(t *testing.T) {
	client := speaking(t, scheduler.SGLang056, testserver.Answers{
		"Generate": replying(bareAbort()), "GetModelInfo": replying(&sglangpb.GetModelInfoResponse{MaxReqInputLen: 3}),
	})
	_, err := client.Generate(t.Context(), scheduler.Request{InputIDs: prompt})
	equal(t, "code", as[*scheduler.ServerError](t, err).Code, codes.Aborted)

	_, err = drain(t, client, scheduler.Request{InputIDs: make([]uint32, 4)})
	tooLong := as[*scheduler.ContextLengthError](t, err)
	equal(t, "numbers", [2]int{tooLong.PromptTokens, tooLong.Limit}, [2]int{4, 2})
}

func TestAnAbortThatWasAskedForIsNoError(t *testing.T) {
	client := speaking(t, scheduler.SGLang056, testserver.Answers{
		"Generate": replying(testserver.Chunk(0, 1), bareAbort()), "Abort": replying(&sglangpb.AbortResponse{}),
	})
	var result *scheduler.Result
	for event, err := range client.Stream(t.Context(), scheduler.Request{InputIDs: prompt, RequestID: "job"}) {
		check(t, err)
		if result = event.Result; result == nil {
			_, err := client.Abort(t.Context(), "job")
			check(t, err)
		}
	}
	equal(t, "reason", result.Completions[0].FinishReason, "abort")
}

func TestAnErrorThatAnswersOurAbortIsNoError(t *testing.T) {
	client := speaking(t, scheduler.SGLang053RC2, testserver.Answers{
		"Generate": {Replies: []proto.Message{testserver.Chunk(0, 1)}, Status: status.Error(codes.Internal, "Request aborted")},
		"Abort":    replying(&sglangpb.AbortResponse{}),
	})
	request := scheduler.Request{InputIDs: prompt, RequestID: "job"}
	_, err := drain(t, client, request)
	equal(t, "unasked", status.Code(err), codes.Internal)
	var result *scheduler.Result
	for event, err := range client.Stream(t.Context(), request) {
		check(t, err)
		result = event.Result
		_, err = client.Abort(t.Context(), "job")
		check(t, err)
	}
	equal(t, "reason", result.Completions[0].FinishReason, "abort")
}

func TestPlaceholderModelInfoIsLeftOut(t *testing.T) {
	reply := &sglangpb.GetModelInfoResponse{VocabSize: 128256, BosTokenId: 1, MaxContextLength: 99999, MaxReqInputLen: 10}
	for _, protocol := range []scheduler.Protocol{scheduler.SGLangSMG, scheduler.SGLang056} {
		info, err := speaking(t, protocol, testserver.Answers{"GetModelInfo": replying(reply)}).ModelInfo(t.Context())
		check(t, err)
		equal(t, "info", info, scheduler.ModelInfo{MaxReqInputLen: 9, BOSTokenID: -1, PadTokenID: -1})
	}
}
