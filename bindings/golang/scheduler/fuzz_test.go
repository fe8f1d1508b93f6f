package scheduler

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	rc0pb "example.com/sglang-scheduler/bindings/golang/gen/sglang_0_5_3rc0"
	apipb "example.com/sglang-scheduler/bindings/golang/gen/sglang_api_v1"
	nativepb "example.com/sglang-scheduler/bindings/golang/gen/vllm_native"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
)

// A cannedConn answers each streaming call with length-prefixed messages, without a socket.
type cannedConn struct {
	data    []byte
	sending sync.Mutex
	request []byte // This is the last message that was sent.
}

type cannedStream struct {
	grpc.ClientStream
	conn *cannedConn
	data []byte
}

func (c *cannedConn) Invoke(context.Context, string, any, any, ...grpc.CallOption) error { return nil }
func (c *cannedStream) CloseSend() error                                                 { return nil }
func (c *cannedStream) Trailer() metadata.MD                                             { return nil }

func (c *cannedConn) NewStream(context.Context, *grpc.StreamDesc, string, ...grpc.CallOption) (grpc.ClientStream, error) {
	return &cannedStream{conn: c, data: c.data}, nil
}

func (c *cannedStream) SendMsg(request any) (err error) {
	c.conn.sending.Lock()
	defer c.conn.sending.Unlock()
	c.conn.request, err = proto.Marshal(request.(proto.Message))
	return err
}

func (c *cannedStream) RecvMsg(reply any) error {
	message, size := protowire.ConsumeBytes(c.data)
	if size < 0 {
		return io.EOF
	}
	c.data = c.data[size:]
	return proto.Unmarshal(message, reply.(proto.Message))
}

func framed(responses ...proto.Message) (data []byte) {
	for _, response := range responses {
		message, _ := proto.Marshal(response)
		data = protowire.AppendBytes(data, message)
	}
	return data
}

// framedJSON frames messages of one kind that are written in protobuf's JSON.
func framedJSON(f *testing.F, kind proto.Message, texts ...string) (data []byte) {
	for _, text := range texts {
		if err := protojson.Unmarshal([]byte(text), kind); err != nil {
			f.Fatal(err)
		}
		data = append(data, framed(kind)...)
	}
	return data
}

// nativeStreams returns streams of the engines' own services that use each part of a reply.
func nativeStreams(f *testing.F) map[Protocol][][]byte {
	const (
		entry, other = `{"token_id": 4, "logprob": -1}`, `{"token_id": 5}`
		row          = `{"row": {"entries": [` + entry + `]}}`
		first        = `{"frame": {"text": "a", "output_ids": {"ids": [4]}, "meta_info": {"completion_tokens": 1,
			"output_token_logprobs": {"entries": [` + entry + `]}, "output_top_logprobs": [` + row + `], "output_token_ids_logprobs": [` + row + `],
			"input_token_logprobs": {"entries": [{}, ` + entry + `, ` + entry + `]}, "input_top_logprobs": [{}, ` + row + `, {}]}}}`
		end        = `"completion_tokens": 2, "finish_reason": {"stop": {"matched": {"token": 5}}}, "weight_versions": [{"version": "v"}]`
		candidates = `{"tokens": [{"id": 4, "logprob": -1}]}`
	)
	item := &apipb.GenerateStreamItem{}
	return map[Protocol][][]byte{
		SGLangAPIV1: {
			framedJSON(f, item, first, `{"frame": {"text": "ab", "output_ids": {"ids": [4, 5]}, "meta_info": {`+end+`,
				"output_token_logprobs": {"entries": [`+entry+`, `+other+`]}, "output_top_logprobs": [`+row+`, {}]}}}`),
			framedJSON(f, item, first, `{"frame": {"text": "b", "output_ids": {"ids": [5]}, "meta_info": {`+end+`}}}`),
			framedJSON(f, item, first, `{"error": {"error": {"code": 499}}}`),
			framedJSON(f, item, first, `{"frame": {"meta_info": {"finish_reason": {"abort": {"status_code": 503}}}}}`),
			framedJSON(f, item, `{"error": {"error": {"code": 400, "message": "`+overBudget+`"}}}`),
		},
		VLLMNative: {framedJSON(f, &nativepb.GenerateResponse{},
			`{"prompt_info": {"token_ids": [1, 2, 3], "logprobs": [0, -1, -1], "candidate_tokens": [{}, `+candidates+`, {}]}}`,
			`{"outputs": {"text": "a", "token_ids": [4], "logprobs": [-1], "candidate_tokens": [`+candidates+`]}}`,
			`{"outputs": {"finish_info": {"num_output_tokens": 1, "finish_reason": "STOP", "weight_versions": {"spans": [{}]}}}}`)},
	}
}

func requestOf(bits uint8) Request {
	on := func(bit int) int { return int(bits >> bit & 1) }
	return Request{
		InputIDs: []uint32{1, 2, 3}, N: 1 + on(0), Logprobs: on(1) == 1, TopLogprobs: on(2), PromptLogprobs: on(3) == 1,
		PromptLogprobsFrom: 2 * on(4), TokenIDsLogprob: make([]uint32, on(5)), MaxNewTokens: Ptr(8 - 8*on(6)),
	}
}

func FuzzDemux(f *testing.F) {
	protocols := []Protocol{SGLang, SGLangSMG, SGLang056, SGLang053RC2, VLLM, SGLangAPIV1, VLLMNative, SGLang053RC0}
	scored := testserver.Complete(0, 2, 4, 5)
	rows := []*sglangpb.TopLogProbs{{TokenIds: []uint32{4}, Values: []float32{-1}}, {}, {}}
	scored.GetComplete().OutputLogprobs = testserver.Logprobs(4, 5)
	scored.GetComplete().OutputLogprobs.TopLogprobs = rows[:2]
	scored.GetComplete().InputLogprobs = &sglangpb.InputLogProbs{
		TokenIds: []uint32{1, 2, 3}, TokenLogprobs: []*sglangpb.InputTokenLogProb{{}, {Value: Ptr[float32](-1)}, {}}, TopLogprobs: rows,
	}
	for protocol := range uint8(len(protocols)) {
		f.Add(protocol, uint8(0), framed(testserver.Chunk(0, 4), testserver.Complete(0, 2, 4, 5)))
		f.Add(protocol, uint8(1), framed(testserver.Chunk(1, 4), testserver.Complete(0, 1, 6), testserver.Complete(1, 2, 5)))
		f.Add(protocol, uint8(0x81), framed(testserver.Complete(0, 1, 6), testserver.Complete(0, 1, 7), testserver.Chunk(7, 1)))
		f.Add(protocol, uint8(0x0e), framed(scored))
	}
	rc0 := framedJSON(f, &rc0pb.GenerateResponse{}, `{"chunk": {"token_id": 4, "completion_tokens": 1}}`, `{"complete": {"output_ids": [5]}}`)
	for _, bits := range []uint8{0, 1, 0x41} {
		f.Add(uint8(slices.Index(protocols, SGLang053RC0)), bits, rc0)
	}
	for protocol, streams := range nativeStreams(f) {
		for _, data := range streams {
			for _, bits := range []uint8{0, 1, 0x0f, 0x10, 0x60, 0x81} {
				f.Add(uint8(slices.Index(protocols, protocol)), bits, data)
				f.Add(uint8(slices.Index(protocols, protocol)+len(protocols)), bits, data)
			}
		}
	}
	f.Fuzz(func(t *testing.T, protocol, bits uint8, data []byte) {
		client := NewClient(&cannedConn{data: data}, WithProtocol(protocols[int(protocol)%len(protocols)]), WithMaxRetries(0))
		request := requestOf(bits)
		if int(protocol) >= len(protocols) {
			request.InputIDs, request.Text = nil, "a b c"
		}
		texts := make([]string, request.N)
		tokens, ended, total := make([][]uint32, request.N), make([]bool, request.N), 0
		var result *Result
		err := client.run(t.Context(), generation{Request: request, streamed: bits < 0x80}, func(event Event) bool {
			if ended[event.Index] || result != nil {
				t.Fatalf("an event after the end: %+v", event)
			}
			if request.wantsLogprobs() && len(event.Logprobs) != len(event.TokenIDs) {
				t.Fatalf("tokens and logprobs differ in number: %+v", event)
			}
			tokens[event.Index] = append(tokens[event.Index], event.TokenIDs...)
			texts[event.Index] += event.Text
			ended[event.Index], result, total = event.Completion != nil, event.Result, total+len(event.TokenIDs)
			return true
		})
		failure, cut := new(ServerError), new(IncompleteStreamError)
		switch {
		case errors.As(err, &cut):
			result = cut.Partial
		case errors.As(err, &failure):
			result = failure.Partial
		case errors.As(err, new(*ProtocolError)), errors.As(err, new(*UnsupportedError)):
			return
		case err != nil || result == nil || slices.Contains(ended, false):
			t.Fatalf("got %v and %v, and the samples that ended are %v", result, err, ended)
		}
		if result == nil {
			return
		}
		for index, sample := range result.Completions {
			if sample.Index != index || sample.Text != texts[index] || !slices.Equal(sample.TokenIDs, tokens[index]) || result.Usage.CompletionTokens != total {
				t.Fatalf("the events add up to %v, but the result is %+v", tokens, result)
			}
		}
	})
}
