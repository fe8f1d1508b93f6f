package text_test

import (
	"errors"
	"testing"

	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/gen/vllm"
	"example.com/sglang-scheduler/bindings/golang/internal/fake"
	"example.com/sglang-scheduler/bindings/golang/internal/faketext"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/text"
)

func TestTextOverVLLMLeavesOutItsUnnamedEOSAndTakesAnyNumberOfStops(t *testing.T) {
	pieces := faketext.Archive(faketext.Files())
	chunk := &vllmpb.GenerateStreamChunk{TokenIds: []uint32{faketext.Red, faketext.EOS}}
	end := &vllmpb.GenerateComplete{OutputIds: []uint32{faketext.EOS}, CompletionTokens: 1, FinishReason: "stop"}
	conn := fake.Connect(t, fake.Serve(t, fake.Player{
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
	conn := fake.Connect(t, fake.Serve(t, fake.Player{}.Server()))
	_, err := text.NewClient(t.Context(), conn, text.WithProtocol(scheduler.SGLang056))
	var refusal *scheduler.UnsupportedError
	if !errors.As(err, &refusal) || refusal.Option != "GetTokenizer" || refusal.Protocol != scheduler.SGLang056 {
		t.Errorf("got %v", err)
	}
}
