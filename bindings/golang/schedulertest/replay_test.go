//go:build realserver

package schedulertest_test

import (
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/schedulertest"
)

func TestReplayAnswersAsTheEngineDid(t *testing.T) {
	server := schedulertest.Replay(t, "../../../tests/recordings/sglang-1.0.1.jsonl", "--api-key", "sesame")
	request := scheduler.Request{
		InputIDs: []uint32{504, 3575, 282, 4649, 314}, Temperature: scheduler.Ptr(0.0), MaxNewTokens: scheduler.Ptr(3), Logprobs: true,
	}
	client := server.Client()
	if said := must(client.Generate(t.Context(), request)).Completions[0].TokenIDs; !slices.Equal(said, []uint32{7042, 30, 7042}) {
		t.Errorf("got %v", said)
	}

	request.MaxNewTokens = scheduler.Ptr(99)
	_, err := client.Generate(t.Context(), request)
	if status.Code(err) != codes.NotFound || !strings.Contains(err.Error(), "max_new_tokens: recorded 3, sent 99") {
		t.Errorf("got %v", err)
	}
	if outcomes := server.Journal().Outcomes(); len(outcomes) != 2 || outcomes[0] != "finished" || outcomes[1] != "error" {
		t.Errorf("the journal has %v", outcomes)
	}
	server.Reset()
	if journal := server.Journal(); len(journal) != 0 {
		t.Errorf("after Reset the journal has %v", journal)
	}
}
