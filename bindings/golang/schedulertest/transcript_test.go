package schedulertest_test

import (
	"context"
	"fmt"
	"io"
	"strings"
	"testing"

	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/schedulertest"
)

const eos = 258

// workers holds the fake, and the real server too under the build tag realserver.
var workers = map[string]func(testing.TB, schedulertest.Options) *schedulertest.Server{"fake": schedulertest.FakeWith}

// A change adjusts the default request: "hi", streamed, with the id "r" and room for 20 tokens.
type change func(*sglangpb.GenerateRequest)

func id(id string) change { return func(r *sglangpb.GenerateRequest) { r.RequestId = id } }
func prompt(text string) change {
	return func(r *sglangpb.GenerateRequest) { r.Tokenized.InputIds = ids(text) }
}
func unstreamed(r *sglangpb.GenerateRequest) { r.Stream = false }
func n(count uint32) change                  { return sampling(&sglangpb.SamplingParams{N: count}) }
func limit(tokens uint32) change             { return sampling(&sglangpb.SamplingParams{MaxNewTokens: &tokens}) }

func schema(text string) change {
	return sampling(&sglangpb.SamplingParams{Constraint: &sglangpb.SamplingParams_JsonSchema{JsonSchema: text}})
}

func sampling(params *sglangpb.SamplingParams) change {
	return func(r *sglangpb.GenerateRequest) { proto.Merge(r.SamplingParams, params) }
}

func ids(text string) (ids []uint32) {
	for _, b := range []byte(text) {
		ids = append(ids, uint32(b))
	}
	return ids
}

// A call is read through the raw stub, since a client would hide how the stream was cut up.
type call struct {
	stream sglangpb.SglangScheduler_GenerateClient
}

func begin(ctx context.Context, t *testing.T, server *schedulertest.Server, changes ...change) call {
	request := &sglangpb.GenerateRequest{
		RequestId: "r", Stream: true, Tokenized: &sglangpb.TokenizedInput{InputIds: ids("hi")},
		SamplingParams: &sglangpb.SamplingParams{MaxNewTokens: proto.Uint32(20)},
	}
	for _, change := range changes {
		change(request)
	}
	return call{must(sglangpb.NewSglangSchedulerClient(testserver.Connect(t, server.Address)).Generate(ctx, request))}
}

// next spells a chunk as 0:ab, a complete as 0=ab/stop(b), EOS as $, and the end as its status.
func (c call) next() (word string, ended bool) {
	response, err := c.stream.Recv()
	switch {
	case err == io.EOF:
		return "OK", true
	case err != nil:
		return status.Code(err).String(), true
	case response.GetChunk() != nil:
		return fmt.Sprintf("%d:%s", response.GetChunk().Index, spell(response.GetChunk().TokenIds)), false
	case response.GetError() != nil:
		return fmt.Sprintf("error(%s,%s)", response.GetError().HttpStatusCode, response.GetError().Message), false
	}
	complete := response.GetComplete()
	matched := complete.GetMatchedStopStr()
	if id := complete.GetMatchedTokenId(); id != 0 {
		matched = spell([]uint32{id})
	}
	if matched != "" {
		matched = "(" + matched + ")"
	}
	return fmt.Sprintf("%d=%s/%s%s", complete.Index, spell(complete.OutputIds), complete.FinishReason, matched), false
}

// expect reads as many words as want has. A transcript that ends in a status is thus whole.
func (c call) expect(t *testing.T, want string) {
	t.Helper()
	var words []string
	for ended := false; !ended && len(words) < len(strings.Fields(want)); {
		var word string
		word, ended = c.next()
		words = append(words, word)
	}
	if got := strings.Join(words, " "); got != want {
		t.Errorf("\n got %s\nwant %s", got, want)
	}
}

func spell(ids []uint32) (text string) {
	for _, id := range ids {
		if id == eos {
			id = '$'
		}
		text += string(rune(id))
	}
	return text
}
