package scheduler_test

import (
	"errors"
	"math"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

type serverInfo = func() (*sglangpb.GetServerInfoResponse, error)

// record returns a client, and the Generate requests that reach its worker.
func record(t *testing.T, info serverInfo) (*scheduler.Client, chan *sglangpb.GenerateRequest) {
	requests := make(chan *sglangpb.GenerateRequest, 64)
	worker := testserver.Worker{OnServerInfo: info, OnGenerate: func(request *sglangpb.GenerateRequest, stream testserver.Stream) error {
		requests <- request
		for index := range request.GetSamplingParams().GetN() {
			// Only an abort may leave out what the request asked for.
			complete := testserver.Complete(index, 0)
			complete.GetComplete().FinishReason = "abort"
			testserver.Send(stream, complete)
		}
		return nil
	}}
	return dial(t, testserver.Serve(t, worker.Server())), requests
}

func TestWhatGoesOnTheWire(t *testing.T) {
	const neutral = "n: 1, top_p: 1, top_k: -1, repetition_penalty: 1"
	for name, test := range map[string]struct {
		request        scheduler.Request
		sampling, rest string
	}{
		"defaults": {scheduler.Request{}, neutral + ", temperature: 1, max_new_tokens: 128", "logprob_start_len: -1"},
		"explicit zeros": {
			scheduler.Request{Temperature: scheduler.Ptr(0.0), MaxNewTokens: scheduler.Ptr(0), Seed: scheduler.Ptr(0)},
			neutral + `, max_new_tokens: 0, custom_params {fields {key: "sampling_seed", value {number_value: 0}}}`,
			"logprob_start_len: -1",
		},
		"no limit": {
			scheduler.Request{MaxNewTokens: scheduler.Ptr(scheduler.UntilContextFull), MinNewTokens: 500, TopLogprobs: 1},
			neutral + ", temperature: 1, min_new_tokens: 500",
			"logprob_start_len: -1, return_logprob: true, top_logprobs_num: 1",
		},
		"image files": {
			scheduler.Request{Images: []scheduler.Image{{Data: []byte("a")}, {Data: []byte("b")}}, PromptLogprobsFrom: 9},
			neutral + ", temperature: 1, max_new_tokens: 128",
			`logprob_start_len: 8, return_logprob: true, mm_inputs {image_data: ["a", "b"]}`,
		},
		"mixed images and extra fields": {
			scheduler.Request{
				Images: []scheduler.Image{{Data: []byte("a")}, {URL: "data:,b"}},
				Extra:  &sglangpb.GenerateRequest{DataParallelRank: scheduler.Ptr[int32](0), LogMetrics: true},
			},
			neutral + ", temperature: 1, max_new_tokens: 128",
			`logprob_start_len: -1, mm_inputs {image_urls: ["data:;base64,YQ==", "data:,b"]},
			data_parallel_rank: 0, log_metrics: true`,
		},
		"everything": {
			scheduler.Request{
				N: 2, MaxNewTokens: scheduler.Ptr(9), MinNewTokens: 3, Temperature: scheduler.Ptr(0.5), TopP: 0.9, TopK: 40,
				MinP: 0.1, FrequencyPenalty: 0.2, PresencePenalty: -0.3, RepetitionPenalty: 1.1,
				LogitBias: map[uint32]float64{64: -5}, Stop: []string{"Δ"}, StopTokenIDs: []uint32{4}, IgnoreEOS: true,
				TokenIDsLogprob: []uint32{6}, PromptLogprobs: true, StreamInterval: 5,
				Seed: scheduler.Ptr(math.MaxInt32), CustomParams: map[string]any{"list": []int{1}},
			},
			`n: 2, max_new_tokens: 9, min_new_tokens: 3, temperature: 0.5, top_p: 0.9, top_k: 40, min_p: 0.1,
			frequency_penalty: 0.2, presence_penalty: -0.3, repetition_penalty: 1.1, logit_bias {key: "64", value: -5},
			stop: "Δ", stop_token_ids: 4, ignore_eos: true, stream_interval: 5, custom_params {
				fields {key: "sampling_seed", value {number_value: 2147483647}}
				fields {key: "list", value {list_value {values {number_value: 1}}}}}`,
			"logprob_start_len: 0, return_logprob: true, token_ids_logprob: 6",
		},
	} {
		t.Run(name, func(t *testing.T) {
			want := &sglangpb.GenerateRequest{}
			text := `request_id: "r", tokenized {input_ids: [15496, 995]}, sampling_params {
				skip_special_tokens: true, spaces_between_special_tokens: true, ` + test.sampling + "}, " + test.rest
			if err := prototext.Unmarshal([]byte(text), want); err != nil {
				t.Fatal(err)
			}
			client, requests := record(t, testserver.Extensions("image_data", "sampling_seed"))
			test.request.InputIDs, test.request.RequestID = prompt, "r"
			generate(t, client, test.request)
			stream(t, client, test.request)
			for _, want.Stream = range []bool{false, true} {
				if got := <-requests; !proto.Equal(got, want) {
					t.Errorf("got  %v\nwant %v", got, want)
				}
			}
			equal(t, "the seed in the caller's map", test.request.CustomParams["sampling_seed"], nil)
		})
	}
}

func TestEachCallGetsANewIDOfOneLength(t *testing.T) {
	client, requests := record(t, nil)
	events := client.Stream(t.Context(), scheduler.Request{InputIDs: prompt})
	seen := map[string]bool{}
	for range 20 {
		for event, err := range events {
			if err != nil {
				t.Fatal(err)
			}
			id := (<-requests).GetRequestId()
			equal(t, "the result's id", event.Result.RequestID, id)
			equal(t, id+" is 32 hex digits", regexp.MustCompile(`^[0-9a-f]{32}$`).MatchString(id), true)
			seen[id] = true
		}
	}
	equal(t, "distinct ids", len(seen), 20)
}

func TestASeedIsNeverDroppedSilently(t *testing.T) {
	for name, info := range map[string]serverInfo{
		"no GetServerInfo": nil,
		"no extensions":    func() (*sglangpb.GetServerInfoResponse, error) { return &sglangpb.GetServerInfoResponse{}, nil },
		"other extensions": testserver.Extensions("priority"),
	} {
		client, requests := record(t, info)
		_, err := client.Generate(t.Context(), scheduler.Request{InputIDs: prompt, Seed: scheduler.Ptr(0)})
		equal(t, name, as[*scheduler.UnsupportedError](t, err).Option, "Seed")
		equal(t, "matches ErrUnsupported", errors.Is(err, errors.ErrUnsupported), true)
		equal(t, "requests sent", len(requests), 0)
	}
}

func TestImagesAreNeverDroppedSilently(t *testing.T) {
	client, _ := record(t, testserver.Extensions("sampling_seed"))
	images := []scheduler.Image{{Data: []byte("a")}}
	_, generateErr := client.Generate(t.Context(), scheduler.Request{InputIDs: prompt, Images: images})
	_, embedErr := client.Embed(t.Context(), scheduler.EmbedRequest{InputIDs: prompt, Images: images})
	for _, err := range []error{generateErr, embedErr} {
		equal(t, "option", as[*scheduler.UnsupportedError](t, err).Option, "Images")
	}
}

func TestSeedSupportIsAskedForUntilConfirmed(t *testing.T) {
	var asked atomic.Int32
	client, _ := record(t, func() (*sglangpb.GetServerInfoResponse, error) {
		if asked.Add(1) == 1 {
			return nil, status.Error(codes.Internal, "broken")
		}
		return testserver.Extensions("sampling_seed")()
	})
	request := scheduler.Request{InputIDs: prompt, Seed: scheduler.Ptr(7)}
	_, err := client.Generate(t.Context(), request)
	equal(t, "code", as[*scheduler.ServerError](t, err).Code, codes.Internal)
	generate(t, client, request)
	generate(t, client, request)
	equal(t, "questions", asked.Load(), 2)
}

func TestABadRequestNamesItsFieldAndIsNotSent(t *testing.T) {
	client, requests := record(t, testserver.Extensions("sampling_seed"))
	for want, request := range map[string]scheduler.Request{
		"InputIDs is empty":                      {},
		"N must":                                 {N: -1},
		"MaxNewTokens must":                      {MaxNewTokens: scheduler.Ptr(-2)},
		"MinNewTokens must be from 0 to 128":     {MinNewTokens: 129},
		"Temperature must":                       {Temperature: scheduler.Ptr(math.NaN())},
		"TopP must be from 0 to 1, got 1.5":      {TopP: 1.5},
		"TopK must":                              {TopK: -2},
		"MinP must":                              {MinP: -0.1},
		"FrequencyPenalty must":                  {FrequencyPenalty: 3},
		"PresencePenalty must":                   {PresencePenalty: -3},
		"RepetitionPenalty must":                 {RepetitionPenalty: math.Inf(1)},
		"LogitBias[3]":                           {LogitBias: map[uint32]float64{3: math.NaN()}},
		"Seed must":                              {Seed: scheduler.Ptr(-1)},
		"Seed and CustomParams":                  {Seed: scheduler.Ptr(1), CustomParams: map[string]any{"sampling_seed": 2}},
		"TopLogprobs must":                       {TopLogprobs: -1},
		"StreamInterval must":                    {StreamInterval: -1},
		"CustomParams: ":                         {CustomParams: map[string]any{"f": func() {}}},
		"Stop[1] is empty or not UTF-8":          {Stop: []string{"a", "\xce"}},
		"EBNF and Regex cannot be combined":      {Regex: "a", EBNF: "b"},
		"PromptLogprobsFrom must be from 0 to 1": {PromptLogprobsFrom: 2},
		"InputEmbeds has 1 vectors for 2":        {InputEmbeds: [][]float32{{1}}},
		"InputEmbeds[1]":                         {InputEmbeds: [][]float32{{1}, {1, 2}}},
		"Images[0]":                              {Images: []scheduler.Image{{}}},
		"CacheSalt and CustomParams":             {CacheSalt: "a", CustomParams: map[string]any{"cache_salt": "b"}},
		"Extra sets stream":                      {Extra: &sglangpb.GenerateRequest{Stream: true}},
		"Stop[0] is empty or not UTF-8":          {Stop: []string{""}},
	} {
		if !strings.HasPrefix(want, "InputIDs") {
			request.InputIDs = prompt
		}
		_, err := client.Generate(t.Context(), request)
		if !errors.Is(err, scheduler.ErrInvalidRequest) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	equal(t, "requests sent", len(requests), 0)
}
