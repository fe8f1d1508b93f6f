package text_test

import (
	"errors"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	nativepb "example.com/sglang-scheduler/bindings/golang/gen/vllm_native"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/text"
)

// nativeWorker names this model, and answers with one token and a text that no tokenizer would give it.
func nativeWorker(t *testing.T, model string) (*grpc.ClientConn, func() *nativepb.GenerateRequest) {
	requests := make(chan []byte, 2)
	output := &nativepb.SequenceOutput{
		Text: "the server's", TokenIds: []uint32{1}, FinishInfo: &nativepb.FinishInfo{NumOutputTokens: 1, FinishReason: nativepb.FinishInfo_LENGTH},
	}
	conn := testserver.Connect(t, testserver.Serve(t, testserver.Answers{
		"GetModelInfo":   {Replies: []proto.Message{&nativepb.ModelInfo{ModelId: model}}},
		"GenerateStream": {Requests: requests, Replies: []proto.Message{&nativepb.GenerateResponse{Outputs: output}}},
	}.Server()))
	return conn, func() *nativepb.GenerateRequest {
		var request nativepb.GenerateRequest
		if err := proto.Unmarshal(<-requests, &request); err != nil {
			t.Fatal(err)
		}
		return &request
	}
}

func TestWithoutATokenizerTheWorkerDoesItsWork(t *testing.T) {
	conn, sent := nativeWorker(t, filepath.Join(t.TempDir(), "elsewhere"))
	client, err := text.NewClient(t.Context(), conn, text.WithProtocol(scheduler.VLLMNative))
	if err != nil || client.Tokenizer() != nil {
		t.Fatal(client, err)
	}
	result, err := client.Generate(t.Context(), "a", scheduler.Request{N: 2})
	if err != nil || result.Completions[1].Text != "the server's" || result.Usage.CompletionTokens != 2 || sent().GetText() != "a" {
		t.Errorf("got %+v and %v", result, err)
	}
	if _, err := client.Generate(t.Context(), "", scheduler.Request{InputIDs: []uint32{1}}); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("ids gave %v", err)
	}
	if _, err := client.Keeping(1).Generate(t.Context(), "a", scheduler.Request{}); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("Keeping gave %v", err)
	}
	_, err = text.NewClient(t.Context(), conn, text.WithProtocol(scheduler.VLLMNative), text.WithSpecialTokens())
	if err == nil || !strings.Contains(err.Error(), `elsewhere", is not on this machine`) {
		t.Errorf("special tokens gave %v", err)
	}
}

func TestTheTokenizerThatAWorkerNamesIsLoadedFromThisMachine(t *testing.T) {
	folder, _ := filepath.Abs("../../../tests/golden")
	conn, sent := nativeWorker(t, folder)
	client, err := text.NewClient(t.Context(), conn, text.WithProtocol(scheduler.VLLMNative))
	if err != nil || client.Tokenizer() == nil {
		t.Fatal(client, err)
	}
	result, err := client.Generate(t.Context(), "a", scheduler.Request{})
	if err != nil || result.Completions[0].Text != client.Tokenizer().Decode([]uint32{1}, true) || sent().GetTokenIds() == nil {
		t.Errorf("got %+v and %v", result, err)
	}
}
