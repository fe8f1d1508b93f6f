package scheduler_test

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// expect returns a client whose worker must get exactly one call of method, with want.
func expect(t *testing.T, method string, want proto.Message, replies ...proto.Message) *scheduler.Client {
	requests := make(chan []byte, 8)
	t.Cleanup(func() {
		if len(requests) != 1 {
			t.Fatalf("%s was called %d times", method, len(requests))
		}
		wantRequest(t, <-requests, want)
	})
	return dial(t, testserver.Serve(t, testserver.Answers{method: {Requests: requests, Replies: replies}}.Server()))
}

func parse[M proto.Message](t *testing.T, message M, text string) M {
	check(t, protojson.Unmarshal([]byte(text), message))
	return message
}

func TestEmbedSendsSegmentsOrAPair(t *testing.T) {
	reply := &sglangpb.EmbedResponse{Embedding: []float32{2}}
	for text, request := range map[string]scheduler.EmbedRequest{
		`{"tokenized": {"input_ids": [15496, 995]}, "token_type_ids": [0, 1]}`: {InputIDs: prompt, Segments: []int32{0, 1}},
		`{"request_id": "r", "is_cross_encoder": true, "texts": ["q", "d"]}`:   {Pair: &[2]string{"q", "d"}, RequestID: "r"},
	} {
		vector, err := expect(t, "Embed", parse(t, &sglangpb.EmbedRequest{}, text), reply).Embed(t.Context(), request)
		check(t, err)
		equal(t, "vector", vector, []float32{2})
	}
}

func TestAnEngineGetsASegmentForEachToken(t *testing.T) {
	for protocol, want := range map[scheduler.Protocol][]int32{
		scheduler.SGLang: nil, scheduler.SGLangSMG: {0, 0}, scheduler.SGLang056: {0, 0},
	} {
		requests := make(chan []byte, 1)
		answers := testserver.Answers{"Embed": {Requests: requests, Replies: []proto.Message{&sglangpb.EmbedResponse{Embedding: []float32{2}}}}}
		client := dial(t, testserver.Serve(t, answers.Server()), scheduler.WithProtocol(protocol))
		_, err := client.Embed(t.Context(), scheduler.EmbedRequest{InputIDs: prompt})
		check(t, err)
		wantRequest(t, <-requests, &sglangpb.EmbedRequest{Tokenized: &sglangpb.TokenizedInput{InputIds: prompt}, TokenTypeIds: want})
	}
}

func TestBadArgumentsAreRefused(t *testing.T) {
	ctx := t.Context()
	failure := func(_ any, err error) error { return err }
	for name, err := range map[string]error{
		"nothing to embed": failure(client.Embed(ctx, scheduler.EmbedRequest{})),
		"too few segments": failure(client.Embed(ctx, scheduler.EmbedRequest{InputIDs: prompt, Segments: []int32{0}})),
		"no context":       failure(client.Score(ctx, scheduler.Request{}, prompt)),
		"no continuation":  failure(client.Score(ctx, scheduler.Request{InputIDs: prompt}, nil)),
		"no id":            failure(client.Abort(ctx, "")),
		"negative steps":   failure(client.StartProfile(ctx, scheduler.ProfileOptions{NumSteps: -1})),
	} {
		equal(t, name, errors.Is(err, scheduler.ErrInvalidRequest), true)
	}
	_, err := client.Embed(ctx, scheduler.EmbedRequest{InputIDs: prompt, Dimensions: 3})
	equal(t, "option", as[*scheduler.UnsupportedError](t, err).Option, "Dimensions")
}

func TestModelInfoParsesItsJSON(t *testing.T) {
	reply := &sglangpb.GetModelInfoResponse{NumLabels: 1, Id2LabelJson: `{"0": "spam"}`, DefaultSamplingParamsJson: `{"top_k": 20}`}
	info, err := expect(t, "GetModelInfo", &sglangpb.GetModelInfoRequest{}, reply).ModelInfo(t.Context())
	check(t, err)
	equal(t, "info", info, scheduler.ModelInfo{NumLabels: 1, Labels: map[int]string{0: "spam"}, DefaultSampling: object{"top_k": 20.0}})

	broken := &sglangpb.GetModelInfoResponse{Id2LabelJson: "[]"}
	_, err = expect(t, "GetModelInfo", &sglangpb.GetModelInfoRequest{}, broken).ModelInfo(t.Context())
	as[*scheduler.ProtocolError](t, err)
}

func TestServerInfo(t *testing.T) {
	reply := parse(t, &sglangpb.GetServerInfoResponse{}, `{"server_args": {"port": 1}, "scheduler_info": {"extensions": ["a"]},
		"active_requests": 2, "uptime_seconds": 1.5, "last_receive_timestamp": 7.25, "sglang_version": "v"}`)
	info, err := expect(t, "GetServerInfo", &sglangpb.GetServerInfoRequest{}, reply).ServerInfo(t.Context())
	check(t, err)
	equal(t, "info", info, scheduler.ServerInfo{
		ServerArgs: object{"port": 1.0}, SchedulerInfo: object{"extensions": []any{"a"}}, Extensions: []string{"a"},
		ActiveRequests: 2, Uptime: 1500 * time.Millisecond, LastOutput: time.UnixMilli(7250), Version: "v",
	})
}

func TestLoadsTellAMissingSectionFromZeros(t *testing.T) {
	reply := parse(t, &sglangpb.GetLoadsResponse{}, `{"loads": [{"dp_rank": 1, "num_waiting_reqs": 3, "lora": {"slots_total": 4}}]}`)
	loads, err := expect(t, "GetLoads", &sglangpb.GetLoadsRequest{Include: []string{"lora"}}, reply).Loads(t.Context(), "lora")
	check(t, err)
	equal(t, "loads", loads, []scheduler.Load{
		{Rank: 1, WaitingRequests: 3, LoRA: object{"slots_used": 0.0, "slots_total": 4.0, "utilization": 0.0}},
	})
}

func TestABusyServerIsNotFlushed(t *testing.T) {
	for _, success := range []bool{false, true} {
		client := expect(t, "FlushCache", &sglangpb.FlushCacheRequest{TimeoutS: 2}, &sglangpb.FlushCacheResponse{Success: success})
		flushed, err := client.FlushCache(t.Context(), 2*time.Second)
		check(t, err)
		equal(t, "flushed", flushed, success)
	}
}

func TestProfilingSendsOnlyWhatIsSetAndReportsARefusal(t *testing.T) {
	want := parse(t, &sglangpb.StartProfileRequest{}, `{"num_steps": 3, "with_stack": false}`)
	client := expect(t, "StartProfile", want, &sglangpb.ProfileResponse{Success: true, Message: "on"})
	message, err := client.StartProfile(t.Context(), scheduler.ProfileOptions{NumSteps: 3, WithStack: scheduler.Ptr(false)})
	check(t, err)
	equal(t, "message", message, "on")

	_, err = expect(t, "StopProfile", &sglangpb.StopProfileRequest{}, &sglangpb.ProfileResponse{Message: "idle"}).StopProfile(t.Context())
	equal(t, "refusal", *as[*scheduler.ServerError](t, err), scheduler.ServerError{Code: codes.FailedPrecondition, Message: "idle"})
}

func TestAdaptersAreLoadedListedAndUnloaded(t *testing.T) {
	const fields = `{"lora_id": "a", "lora_name": "a", "lora_path": "p", "pinned": true}`
	client := expect(t, "LoadLoRAAdapter", parse(t, &sglangpb.LoadLoRAAdapterRequest{}, fields), &sglangpb.LoadLoRAAdapterResponse{Success: true})
	check(t, client.LoadLoRA(t.Context(), scheduler.LoRA{ID: "a", Path: "p", Pinned: true}))

	listing := parse(t, &sglangpb.ListLoadedLoRAAdaptersResponse{}, `{"loaded_adapters": [`+fields+"]}")
	adapters, err := expect(t, "ListLoadedLoRAAdapters", &sglangpb.ListLoadedLoRAAdaptersRequest{}, listing).ListLoRAs(t.Context())
	check(t, err)
	equal(t, "adapters", adapters, []scheduler.LoRA{{ID: "a", Name: "a", Path: "p", Pinned: true}})

	client = expect(t, "UnloadLoRAAdapter", &sglangpb.UnloadLoRAAdapterRequest{LoraId: "b"}, &sglangpb.UnloadLoRAAdapterResponse{Message: "unknown"})
	equal(t, "refusal", as[*scheduler.ServerError](t, client.UnloadLoRA(t.Context(), "b")).Message, "unknown")
}

func TestTheTokenizersArchiveIsJoinedAndChecked(t *testing.T) {
	fetch := func(end string) ([]byte, error) {
		return expect(t, "GetTokenizer", &sglangpb.GetTokenizerRequest{},
			&sglangpb.GetTokenizerChunk{Data: []byte("a")},
			&sglangpb.GetTokenizerChunk{Data: []byte(end), Sha256: fmt.Sprintf("%x", sha256.Sum256([]byte("ab")))},
		).TokenizerArchive(t.Context())
	}
	archive, err := fetch("b")
	check(t, err)
	equal(t, "archive", string(archive), "ab")
	_, err = fetch("c")
	as[*scheduler.ProtocolError](t, err)
}
