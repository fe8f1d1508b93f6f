package scheduler_test

import (
	"testing"

	"google.golang.org/protobuf/proto"

	rc0pb "example.com/sglang-scheduler/bindings/golang/gen/sglang_0_5_3rc0"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

func TestAnUnstreamedRC0CallThatBreaksOffIsAbortedByItsExactIDs(t *testing.T) {
	aborts := make(chan []byte, 8)
	client := speaking(t, scheduler.SGLang053RC0, testserver.Answers{
		"Generate": {},
		"Abort":    {Requests: aborts, Replies: []proto.Message{&rc0pb.AbortResponse{}}},
	})
	_, err := client.Generate(t.Context(), scheduler.Request{InputIDs: prompt, N: 3})
	id := as[*scheduler.IncompleteStreamError](t, err).Partial.RequestID
	for _, suffix := range []string{"", "-1", "-2"} {
		wantRequest(t, <-aborts, &rc0pb.AbortRequest{RequestId: id + suffix})
	}
	equal(t, "further aborts", len(aborts), 0)
}
