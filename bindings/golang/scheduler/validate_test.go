package scheduler_test

import (
	"errors"
	"strings"
	"testing"

	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

func TestTextThatIsNotUTF8IsAnInvalidRequest(t *testing.T) {
	conn := testserver.Connect(t, testserver.Serve(t, testserver.Worker{OnGenerate: testserver.Count}.Server()))
	client, ids := scheduler.NewClient(conn), []uint32{1}
	failure := func(_ any, err error) error { return err }
	for field, err := range map[string]error{
		"request_id":            failure(client.Generate(t.Context(), scheduler.Request{InputIDs: ids, RequestID: "\xff"})),
		"sampling_params.regex": failure(client.Generate(t.Context(), scheduler.Request{InputIDs: ids, Regex: "\xff"})),
		"texts[1]":              failure(client.Embed(t.Context(), scheduler.EmbedRequest{Pair: &[2]string{"a", "\xff"}})),
		"lora_path":             client.LoadLoRA(t.Context(), scheduler.LoRA{ID: "a", Path: "\xff"}),
	} {
		if !errors.Is(err, scheduler.ErrInvalidRequest) || !strings.Contains(err.Error(), field+" is not UTF-8") {
			t.Errorf("%s: got %v", field, err)
		}
	}
}
