package scheduler_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// An engine answers each method with the reply that was last set, and notes the calls.
type engine struct {
	mu      sync.Mutex
	replies map[string]proto.Message
	calls   []string
	// ids holds the id of each Abort and the adapter of each Generate that has one.
	ids []string
}

func newEngine(t *testing.T, protocol scheduler.Protocol, options ...scheduler.Option) (*engine, *scheduler.Client) {
	e := &engine{replies: map[string]proto.Message{
		"Generate": testserver.Complete(0, 1, 7), "Abort": &sglangpb.AbortResponse{}, "Embed": &sglangpb.EmbedResponse{Embedding: []float32{1}},
	}}
	server := grpc.NewServer(grpc.WaitForHandlers(true), grpc.UnknownServiceHandler(e.answer))
	return e, dial(t, testserver.Serve(t, server), append(options, scheduler.WithProtocol(protocol))...)
}

func (e *engine) answer(_ any, stream grpc.ServerStream) error {
	method, _ := grpc.MethodFromServerStream(stream)
	var request sglangpb.GenerateRequest // Abort has its id in the same field.
	if err := stream.RecvMsg(&request); err != nil {
		return err
	}
	e.mu.Lock()
	name := path.Base(method)
	reply := e.replies[name]
	e.calls = append(e.calls, name)
	if name == "Abort" {
		e.ids = append(e.ids, request.RequestId)
	} else if request.LoraId != "" {
		e.ids = append(e.ids, request.LoraId)
	}
	e.mu.Unlock()
	if reply == nil {
		return status.Error(codes.Unimplemented, method)
	}
	err := stream.SendMsg(reply)
	if response, ok := reply.(*sglangpb.GenerateResponse); ok && response.GetChunk() != nil {
		<-stream.Context().Done()
	}
	return err
}

func (e *engine) set(method string, reply proto.Message) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.replies[method] = reply
}

func (e *engine) seen() (calls, ids []string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.calls, e.ids
}

func modelIn(t *testing.T, folder string, vocabSize int) *sglangpb.GetModelInfoResponse {
	check(t, os.MkdirAll(folder, 0o700))
	check(t, os.WriteFile(filepath.Join(folder, "config.json"), fmt.Appendf(nil, `{"vocab_size": %d}`, vocabSize), 0o600))
	return &sglangpb.GetModelInfoResponse{ModelPath: folder, IsGeneration: true, VocabSize: 128256}
}

func wantOutsideVocabulary(t *testing.T, client *scheduler.Client, id uint32) {
	t.Helper()
	_, err := client.Generate(t.Context(), scheduler.Request{InputIDs: []uint32{id}})
	equal(t, "is invalid", errors.Is(err, scheduler.ErrInvalidRequest), true)
	equal(t, "code", [2]codes.Code{status.Code(err), as[*scheduler.ServerError](t, err).Code}, [2]codes.Code{codes.InvalidArgument, codes.InvalidArgument})
}

func TestTheVocabularyIsLearntOnceAndAgainBeforeARefusal(t *testing.T) {
	e, client := newEngine(t, scheduler.SGLang056)
	e.set("GetModelInfo", modelIn(t, t.TempDir(), 100))
	generate(t, client, scheduler.Request{InputIDs: []uint32{99}})
	generate(t, client, scheduler.Request{InputIDs: []uint32{99}})
	wantOutsideVocabulary(t, client, 100)
	calls, _ := e.seen()
	equal(t, "calls", calls, []string{"GetModelInfo", "Generate", "Generate", "GetModelInfo"})
	e.set("GetModelInfo", modelIn(t, t.TempDir(), 101))
	generate(t, client, scheduler.Request{InputIDs: []uint32{100}})
}

func TestAFailedGetModelInfoLeavesTheGuardOn(t *testing.T) {
	e, client := newEngine(t, scheduler.SGLang056)
	broken := &sglangpb.GetModelInfoResponse{Id2LabelJson: "{"}
	e.set("GetModelInfo", broken)
	generate(t, client, scheduler.Request{InputIDs: []uint32{99}})
	e.set("GetModelInfo", modelIn(t, t.TempDir(), 100))
	wantOutsideVocabulary(t, client, 100)
	e.set("GetModelInfo", broken)
	wantOutsideVocabulary(t, client, 100)
}

func TestAnEngineWithoutATokenizerGetsNoStopStrings(t *testing.T) {
	e, client := newEngine(t, scheduler.SGLang056)
	request := scheduler.Request{InputIDs: prompt, Stop: []string{"."}}
	e.set("GetServerInfo", parse(t, &sglangpb.GetServerInfoResponse{}, `{"server_args": {"skip_tokenizer_init": true}}`))
	_, err := client.Generate(t.Context(), request)
	wantUnsupported(t, err, "Stop", scheduler.SGLang056)
	e.set("GetServerInfo", &sglangpb.GetServerInfoResponse{})
	generate(t, client, request)
}

func TestAHubNameIsLookedUpInTheCache(t *testing.T) {
	t.Setenv("HF_HUB_CACHE", t.TempDir())
	repository := filepath.Join(os.Getenv("HF_HUB_CACHE"), "models--a--b")
	model := modelIn(t, filepath.Join(repository, "snapshots", "1f"), 100)
	model.ModelPath = "a/b"
	check(t, os.Mkdir(filepath.Join(repository, "refs"), 0o700))
	check(t, os.WriteFile(filepath.Join(repository, "refs", "main"), []byte("1f"), 0o600))
	e, client := newEngine(t, scheduler.SGLang056)
	e.set("GetModelInfo", model)
	wantOutsideVocabulary(t, client, 100)
}

func TestAStatedSizeIsChecked(t *testing.T) {
	for _, protocol := range []scheduler.Protocol{scheduler.SGLang, scheduler.SGLang056} {
		_, client := newEngine(t, protocol, scheduler.WithVocabSize(100))
		generate(t, client, scheduler.Request{InputIDs: []uint32{99}})
		wantOutsideVocabulary(t, client, 100)
	}
}

func TestOnlyTheModelsOwnTaskIsSent(t *testing.T) {
	e, client := newEngine(t, scheduler.SGLang056)
	embed := func(ids ...uint32) error {
		_, err := client.Embed(t.Context(), scheduler.EmbedRequest{InputIDs: ids})
		return err
	}
	e.set("GetModelInfo", modelIn(t, t.TempDir(), 100))
	wantUnsupported(t, embed(1), "Embed", scheduler.SGLang056)

	bert := modelIn(t, t.TempDir(), 100)
	bert.Architectures, bert.MaxReqInputLen = []string{"BertModel"}, 10
	e.set("GetModelInfo", bert)
	check(t, embed(make([]uint32, 16)...))
	equal(t, "limit", as[*scheduler.ContextLengthError](t, embed(make([]uint32, 17)...)).Limit, 16)
	equal(t, "is invalid", errors.Is(embed(100), scheduler.ErrInvalidRequest), true)
	_, err := client.Generate(t.Context(), scheduler.Request{InputIDs: []uint32{1}})
	wantUnsupported(t, err, "Generate", scheduler.SGLang056)
}

func TestAMockThatOnlyNamesItsModelMayGenerate(t *testing.T) {
	e, client := newEngine(t, scheduler.SGLang056)
	e.set("GetModelInfo", &sglangpb.GetModelInfoResponse{ModelPath: t.TempDir()})
	_, err := client.Generate(t.Context(), scheduler.Request{InputIDs: []uint32{1}})
	check(t, err)
}

func TestTheEnginesDefaultsArePutRight(t *testing.T) {
	e, client := newEngine(t, scheduler.SGLangSMG)
	for architecture, labels := range map[string]int{"LlamaForCausalLM": 0, "BertModel": 0, "BertForSequenceClassification": 2} {
		e.set("GetModelInfo", &sglangpb.GetModelInfoResponse{
			ModelPath: "m", IsGeneration: true, Architectures: []string{architecture},
			NumLabels: 2, Id2LabelJson: `{"0": "LABEL_0", "1": "LABEL_1"}`,
		})
		info, err := client.ModelInfo(t.Context())
		check(t, err)
		equal(t, architecture, []any{info.IsGeneration, info.NumLabels, len(info.Labels), info.ServedModelName},
			[]any{architecture == "LlamaForCausalLM", labels, labels, "m"})
	}
}

func TestLoadsAreReadOnlyWhereTheyAreAnswered(t *testing.T) {
	answers := testserver.Answers{"GetLoads": replying(parse(t, &sglangpb.GetLoadsResponse{}, `{"loads": [{"disaggregation": {"mode": "null"}}]}`))}
	_, err := speaking(t, scheduler.SGLang056, answers).Loads(t.Context())
	wantUnsupported(t, err, "GetLoads", scheduler.SGLang056)
	loads, err := speaking(t, scheduler.SGLangSMG, answers).Loads(t.Context())
	check(t, err)
	equal(t, "section", loads[0].Disaggregation, nil)
}

func TestAnAdaptersIDIsNeverTakenFromAnEarlierAnswer(t *testing.T) {
	e, client := newEngine(t, scheduler.SGLang056)
	for _, id := range []string{"1f", "2e"} {
		e.set("GetServerInfo", parse(t, &sglangpb.GetServerInfoResponse{},
			fmt.Sprintf(`{"server_args": {"enable_lora": true, "lora_paths": [{"lora_name": "a", "lora_id": %q}]}}`, id)))
		generate(t, client, scheduler.Request{InputIDs: prompt, LoRAID: "a"})
	}
	_, ids := e.seen()
	equal(t, "adapters", ids, []string{"1f", "2e"})
}

func TestVLLMsTablesAreNotOverfilled(t *testing.T) {
	client := speaking(t, scheduler.VLLM, testserver.Answers{"Generate": {Status: status.Error(codes.FailedPrecondition, "sent")}})
	for excess := range 2 {
		biases := map[uint32]float64{}
		for id := range 1024 + excess {
			biases[uint32(id)] = 1
		}
		for option, request := range map[string]scheduler.Request{
			"LogitBias":                      {InputIDs: prompt, LogitBias: biases},
			"StopTokenIDs with MinNewTokens": {InputIDs: prompt, StopTokenIDs: make([]uint32, 120+excess), MinNewTokens: 1},
		} {
			if _, err := client.Generate(t.Context(), request); excess == 0 {
				equal(t, option, status.Code(err), codes.FailedPrecondition)
			} else {
				wantUnsupported(t, err, option, scheduler.VLLM)
			}
		}
	}
}

func TestLeavingAStreamAbortsEachSampleAndNoLongerID(t *testing.T) {
	const random = "0123456789abcdef0123456789abcdef"
	for _, test := range []struct {
		id   string
		n    int
		want []string
	}{
		{"job", 1, nil},
		{random, 1, []string{random}},
		{"job", 2, []string{"job-0", "job-1"}},
		{"j", 25, []string{"j-0", "j-1", "j-2", "j-3", "j-4", "j-5", "j-6", "j-7", "j-8", "j-9"}},
	} {
		for _, way := range []string{"break", "cancel", "close"} {
			e, client := newEngine(t, scheduler.SGLang056)
			e.set("Generate", testserver.Chunk(0, 1))
			ctx, cancel := context.WithCancel(t.Context())
			for range client.Stream(ctx, scheduler.Request{InputIDs: prompt, N: test.n, RequestID: test.id}) {
				if way == "break" {
					break
				} else if way == "close" {
					client.Close()
				}
				cancel()
			}
			cancel()
			_, ids := e.seen()
			equal(t, way, ids, test.want)
		}
	}
}

func TestAStreamThatRanToItsEndAbortsNothing(t *testing.T) {
	e, client := newEngine(t, scheduler.SGLang056)
	stream(t, client, scheduler.Request{InputIDs: prompt})
	_, ids := e.seen()
	equal(t, "aborted", ids, nil)
}
