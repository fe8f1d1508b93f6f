package scheduler_test

import (
	"testing"

	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	apipb "example.com/sglang-scheduler/bindings/golang/gen/sglang_api_v1"
	nativepb "example.com/sglang-scheduler/bindings/golang/gen/vllm_native"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// saying returns an answer whose replies are of one kind, in protobuf's JSON.
func saying(t *testing.T, kind proto.Message, texts ...string) (answer testserver.Answer) {
	for _, text := range texts {
		answer.Replies = append(answer.Replies, parse(t, kind.ProtoReflect().New().Interface(), text))
	}
	return answer
}

func TestOnlyATextPromptGetsTheServersText(t *testing.T) {
	frames := func(texts ...string) testserver.Answers {
		first := `{"frame": {"text": "é", "output_ids": {"ids": [4]}, "meta_info": {"completion_tokens": 1}}}`
		return testserver.Answers{"Generate": saying(t, &apipb.GenerateStreamItem{}, append([]string{first}, texts...)...)}
	}
	for name, client := range map[string]*scheduler.Client{
		"cumulative": speaking(t, scheduler.SGLangAPIV1, frames(
			`{"frame": {"text": "é", "output_ids": {"ids": [4, 5]}, "meta_info": {"completion_tokens": 2}}}`,
			`{"frame": {"text": "éé!", "output_ids": {"ids": [4, 5]}, "meta_info": {"completion_tokens": 2, "finish_reason": {"length": {}}}}}`)),
		"incremental": speaking(t, scheduler.SGLangAPIV1, frames(
			`{"frame": {"output_ids": {"ids": [5]}, "meta_info": {"completion_tokens": 2}}}`,
			`{"frame": {"text": "é!", "meta_info": {"completion_tokens": 2, "finish_reason": {"length": {}}}}}`)),
		"vLLM": speaking(t, scheduler.VLLMNative, testserver.Answers{"GenerateStream": saying(t, &nativepb.GenerateResponse{},
			`{"prompt_info": {"num_prompt_tokens": 1}}`, `{"outputs": {"text": "é", "token_ids": [4]}}`, `{"outputs": {"token_ids": [5]}}`,
			`{"outputs": {"text": "é!", "finish_info": {"num_output_tokens": 2, "finish_reason": "LENGTH"}}}`)}),
	} {
		texts := func(request scheduler.Request) []any {
			events, result := stream(t, client, request)
			equal(t, name, result.Completions[0].TokenIDs, []uint32{4, 5})
			return append(each(events, func(event scheduler.Event) any { return event.Text }), result.Completions[0].Text)
		}
		equal(t, name, texts(scheduler.Request{Text: "a"}), []any{"é", "", "é!", "éé!"})
		equal(t, name, texts(scheduler.Request{InputIDs: prompt}), []any{"", "", "", ""})
	}
}

func TestTheNativeServicesDescribeThemselves(t *testing.T) {
	sglang := speaking(t, scheduler.SGLangAPIV1, testserver.Answers{
		"HealthCheck":  saying(t, &apipb.HealthCheckResponse{}, `{"healthy": true}`),
		"GetModelInfo": saying(t, &apipb.GetModelInfoResponse{}, `{"model_path": "m", "tokenizer_path": "m", "served_model_name": "s", "is_generation": true}`),
		"GetServerInfo": saying(t, &apipb.GetServerInfoResponse{},
			`{"version": "1", "max_context_length": 100, "max_total_num_tokens": 64, "deployment_info": {"dp_size": 2}}`),
	})
	vllm := speaking(t, scheduler.VLLMNative, testserver.Answers{
		"Check":        saying(t, &healthpb.HealthCheckResponse{}, `{"status": "SERVING"}`),
		"GetModelInfo": saying(t, &nativepb.ModelInfo{}, `{"model_id": "m", "served_model_name": "s"}`),
		"GetServerInfo": saying(t, &nativepb.ServerInfo{},
			`{"engine_version": "1", "max_model_len": 100, "total_kv_blocks": 4, "kv_block_size": 16, "parallelism": {"data_parallel_size": 2}}`),
	})
	for client, want := range map[*scheduler.Client]struct {
		longest                int
		kind, section, setting string
	}{sglang: {58, "sglang", "deployment_info", "dp_size"}, vllm: {99, "vllm", "parallelism", "data_parallel_size"}} {
		check(t, client.WaitUntilReady(t.Context()))
		model, err := client.ModelInfo(t.Context())
		check(t, err)
		equal(t, "model", model, scheduler.ModelInfo{
			ModelPath: "m", TokenizerPath: "m", ServedModelName: "s", IsGeneration: true,
			MaxContextLength: 100, MaxReqInputLen: want.longest, BOSTokenID: -1, PadTokenID: -1,
		})
		server, err := client.ServerInfo(t.Context())
		check(t, err)
		got := []any{server.Version, server.ServerType, server.MaxTotalNumTokens, server.ServerArgs[want.section].(object)[want.setting]}
		equal(t, "server", got, []any{"1", want.kind, 64, 2.0})
	}
}

func TestTheNativeServicesKnowAnAdapterByOneWord(t *testing.T) {
	requests, ctx := make(chan []byte, 1), t.Context()
	recorded := func(reply proto.Message) testserver.Answer {
		return testserver.Answer{Requests: requests, Replies: []proto.Message{reply}}
	}
	sglang := speaking(t, scheduler.SGLangAPIV1, testserver.Answers{
		"LoadLoraAdapter":   recorded(&apipb.LoraUpdateResponse{Success: true}),
		"UnloadLoraAdapter": recorded(&apipb.LoraUpdateResponse{ErrorMessage: scheduler.Ptr("not loaded")}),
	})
	check(t, sglang.LoadLoRA(ctx, scheduler.LoRA{ID: "a", Path: "/p", Pinned: true}))
	wantRequest(t, <-requests, &apipb.LoadLoraAdapterRequest{LoraName: "a", LoraPath: "/p", Pinned: true})
	equal(t, "refusal", sglang.UnloadLoRA(ctx, "a"), error(&scheduler.ServerError{Code: codes.FailedPrecondition, Message: "not loaded"}))
	wantRequest(t, <-requests, &apipb.UnloadLoraAdapterRequest{LoraName: "a"})
	wantUnsupported(t, sglang.LoadLoRA(ctx, scheduler.LoRA{ID: "a", Name: "b"}), "LoRA.Name", scheduler.SGLangAPIV1)

	vllm := speaking(t, scheduler.VLLMNative, testserver.Answers{
		"LoadLora": recorded(&nativepb.LoadLoraResponse{}), "UnloadLora": recorded(&nativepb.UnloadLoraResponse{}),
		"ListLoras": saying(t, &nativepb.ListLorasResponse{}, `{"adapters": [{"lora_id": 1, "lora_name": "a", "source_path": "/p"}]}`),
	})
	check(t, vllm.LoadLoRA(ctx, scheduler.LoRA{ID: "a", Path: "/p"}))
	wantRequest(t, <-requests, &nativepb.LoadLoraRequest{LoraName: "a", SourcePath: "/p"})
	check(t, vllm.UnloadLoRA(ctx, "a"))
	wantRequest(t, <-requests, &nativepb.UnloadLoraRequest{LoraName: "a"})
	adapters, err := vllm.ListLoRAs(ctx)
	check(t, err)
	equal(t, "adapters", adapters, []scheduler.LoRA{{ID: "a", Name: "a", Path: "/p"}})
	wantUnsupported(t, vllm.LoadLoRA(ctx, scheduler.LoRA{ID: "a", Pinned: true}), "LoRA.Pinned", scheduler.VLLMNative)
}

func TestSGLangsOwnServiceProfiles(t *testing.T) {
	requests := make(chan []byte, 1)
	client := speaking(t, scheduler.SGLangAPIV1, testserver.Answers{
		"StartProfile": {Requests: requests, Replies: []proto.Message{&apipb.ProfileResponse{Success: true, Message: "started"}}},
		"StopProfile":  saying(t, &apipb.ProfileResponse{}, `{"message": "not running"}`),
	})
	message, err := client.StartProfile(t.Context(), scheduler.ProfileOptions{OutputDir: "/o", NumSteps: 2, Activities: []string{"CPU"}})
	check(t, err)
	equal(t, "message", message, "started")
	wantRequest(t, <-requests, parse(t, &apipb.StartProfileRequest{}, `{"output_dir": "/o", "num_steps": 2, "activities": {"items": ["CPU"]}}`))
	_, err = client.StopProfile(t.Context())
	equal(t, "code", status.Code(err), codes.FailedPrecondition)
}

func TestWhatANativeServiceLacksIsNamed(t *testing.T) {
	ctx := t.Context()
	errorOf := func(_ any, err error) error { return err }
	for protocol, own := range map[scheduler.Protocol]map[string]func(*scheduler.Client) error{
		scheduler.SGLangAPIV1: {"ListLoadedLoRAAdapters": func(c *scheduler.Client) error { return errorOf(c.ListLoRAs(ctx)) }},
		scheduler.VLLMNative: {
			"StartProfile": func(c *scheduler.Client) error { return errorOf(c.StartProfile(ctx, scheduler.ProfileOptions{})) },
			"StopProfile":  func(c *scheduler.Client) error { return errorOf(c.StopProfile(ctx)) },
			"Abort":        func(c *scheduler.Client) error { return errorOf(c.Abort(ctx, "a")) }, // This server has no Control.
		},
	} {
		client := speaking(t, protocol, nil)
		for name, call := range own {
			wantUnsupported(t, call(client), name, protocol)
		}
		wantUnsupported(t, errorOf(client.Embed(ctx, scheduler.EmbedRequest{InputIDs: prompt})), "Embed", protocol)
		wantUnsupported(t, errorOf(client.Loads(ctx)), "GetLoads", protocol)
		wantUnsupported(t, errorOf(client.FlushCache(ctx, 0)), "FlushCache", protocol)
		wantUnsupported(t, errorOf(client.TokenizerArchive(ctx)), "GetTokenizer", protocol)
		var last error
		for _, last = range client.KVEvents(ctx, 0) {
		}
		wantUnsupported(t, last, "SubscribeKvEvents", protocol)
	}
}

func TestScoringCannotStartBeyondAText(t *testing.T) {
	for _, client := range []*scheduler.Client{
		speaking(t, scheduler.SGLangAPIV1, testserver.Answers{"Generate": saying(t, &apipb.GenerateStreamItem{},
			`{"frame": {"meta_info": {"prompt_tokens": 2, "input_token_logprobs": {"entries": [{"token_id": 8}]}, "finish_reason": {"length": {}}}}}`)}),
		speaking(t, scheduler.VLLMNative, testserver.Answers{"Generate": saying(t, &nativepb.GenerateResponse{},
			`{"prompt_info": {"num_prompt_tokens": 2, "token_ids": [7, 8], "logprobs": [0, -1]}, "outputs": {"finish_info": {"finish_reason": "LENGTH"}}}`)}),
	} {
		generate(t, client, scheduler.Request{Text: "Hi", PromptLogprobsFrom: 1})
		_, err := client.Generate(t.Context(), scheduler.Request{Text: "Hi", PromptLogprobsFrom: 2})
		equal(t, "message", as[*scheduler.ServerError](t, err).Message, "PromptLogprobsFrom must be below the prompt's length, 2")
	}
}

func TestVLLMScoresUpTo256NamedTokens(t *testing.T) {
	client := speaking(t, scheduler.VLLMNative, testserver.Answers{"Generate": {Status: status.Error(codes.FailedPrecondition, "sent")}})
	_, err := client.Generate(t.Context(), scheduler.Request{InputIDs: prompt, TokenIDsLogprob: make([]uint32, 256)})
	equal(t, "code", status.Code(err), codes.FailedPrecondition)
	_, err = client.Generate(t.Context(), scheduler.Request{InputIDs: prompt, TokenIDsLogprob: make([]uint32, 257)})
	wantUnsupported(t, err, "TokenIDsLogprob", scheduler.VLLMNative)
}

func TestSGLangsOwnServiceIsNotAskedToGenerateWithAnEmbeddingModel(t *testing.T) {
	client := speaking(t, scheduler.SGLangAPIV1, testserver.Answers{
		"GetModelInfo":  saying(t, &apipb.GetModelInfoResponse{}, `{"model_path": "/absent"}`),
		"GetServerInfo": saying(t, &apipb.GetServerInfoResponse{}, `{"max_context_length": 64}`),
	})
	_, err := client.Generate(t.Context(), scheduler.Request{InputIDs: prompt})
	equal(t, "reason", as[*scheduler.UnsupportedError](t, err).Reason, "/absent is an embedding model")
}
