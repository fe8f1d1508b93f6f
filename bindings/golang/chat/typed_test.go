package chat_test

import (
	"errors"
	"testing"
	"time"

	"example.com/sglang-scheduler/bindings/golang/chat"
	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

func TestATypesSchemaIsClosedAndInFieldOrder(t *testing.T) {
	type visit struct {
		When time.Time `json:"when"`
		Pet  struct {
			IsCat bool `json:"cat,omitempty"`
		} `json:"a_pet"`
	}
	sent := make(chan string, 1)
	worker := testserver.Worker{OnGenerate: func(request *sglangpb.GenerateRequest, stream testserver.Stream) error {
		sent <- request.SamplingParams.GetJsonSchema()
		reply := testserver.Complete(0, 1, '{')
		reply.GetComplete().FinishReason = "length"
		return testserver.Send(stream, testserver.Chunk(0, '{'), reply)
	}}
	client, err := chat.Dial(ctx, testserver.Serve(t, testserver.TokenizerServer(worker, testserver.TokenizerArchive(testserver.TokenizerFiles()))))
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	_, result, err := chat.ReplyAs[visit](ctx, client, chat.Conversation{Messages: hello}, scheduler.Request{})
	if !errors.Is(err, chat.ErrCutShort) || result == nil {
		t.Fatalf("got %v and %v", result, err)
	}
	const want = `{"type":"object","properties":{"when":{"type":"string","format":"date-time"},"a_pet":{"type":"object",` +
		`"properties":{"cat":{"type":"boolean"}},"additionalProperties":false}},"required":["when","a_pet"],"additionalProperties":false}`
	if got := <-sent; got != want {
		t.Errorf("got %s", got)
	}
}

func TestWhatReplyAsCannotDecodeIsAnError(t *testing.T) {
	conversation := chat.Conversation{Messages: hello}
	_, _, noSchema := chat.ReplyAs[func()](ctx, client, conversation, scheduler.Request{})
	_, _, several := chat.ReplyAs[bool](ctx, client, conversation, scheduler.Request{N: 2})
	if !errors.Is(noSchema, scheduler.ErrInvalidRequest) || !errors.Is(several, scheduler.ErrInvalidRequest) {
		t.Errorf("got %v and %v", noSchema, several)
	}
	// This worker answers with an object, whatever the schema.
	if _, result, err := chat.ReplyAs[bool](ctx, client, conversation, scheduler.Request{}); err == nil || result == nil {
		t.Errorf("got %v and %v", result, err)
	}
}
