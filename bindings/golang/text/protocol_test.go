package text_test

import (
	"errors"
	"testing"

	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/gen/vllm"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/text"
)

func TestTextOverVLLMLeavesOutItsUnnamedEOSAndTakesAnyNumberOfStops(t *testing.T) {
	pieces := testserver.TokenizerArchive(testserver.TokenizerFiles())
	chunk := &vllmpb.GenerateStreamChunk{TokenIds: []uint32{testserver.Red, testserver.EOS}}
	end := &vllmpb.GenerateComplete{OutputIds: []uint32{testserver.EOS}, CompletionTokens: 1, FinishReason: "stop"}
	conn := testserver.Connect(t, testserver.Serve(t, testserver.Answers{
		"GetTokenizer": {Replies: []proto.Message{pieces[0], pieces[1]}},
		"Generate": {Replies: []proto.Message{
			&vllmpb.GenerateResponse{Response: &vllmpb.GenerateResponse_Chunk{Chunk: chunk}},
			&vllmpb.GenerateResponse{Response: &vllmpb.GenerateResponse_Complete{Complete: end}},
		}},
	}.Server()))
	client, err := text.NewClient(t.Context(), conn, text.WithProtocol(scheduler.VLLM), text.WithSpecialTokens())
	if err != nil {
		t.Fatal(err)
	}
	for want, stops := range map[string][]string{"red": nil, "re": {"1", "2", "3", "4", "d"}} {
		result, err := client.Generate(t.Context(), "a", scheduler.Request{Stop: stops})
		if err != nil || result.Completions[0].Text != want {
			t.Errorf("got %+v, %v; want %q", result, err, want)
		}
	}
}

func TestAnOldServerHasNoTokenizerToFetch(t *testing.T) {
	conn := testserver.Connect(t, testserver.Serve(t, testserver.Answers{}.Server()))
	_, err := text.NewClient(t.Context(), conn, text.WithProtocol(scheduler.SGLang056))
	var refusal *scheduler.UnsupportedError
	if !errors.As(err, &refusal) || refusal.Option != "GetTokenizer" || refusal.Protocol != scheduler.SGLang056 {
		t.Errorf("got %v", err)
	}
}
