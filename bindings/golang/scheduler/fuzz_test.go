package scheduler

import (
	"context"
	"errors"
	"io"
	"slices"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
)

// A cannedConn answers a streaming call with length-prefixed messages, without a socket.
type cannedConn struct {
	grpc.ClientStream
	data    []byte
	request []byte // This is the last message that was sent.
}

func (c *cannedConn) Invoke(context.Context, string, any, any, ...grpc.CallOption) error { return nil }
func (c *cannedConn) CloseSend() error                                                   { return nil }
func (c *cannedConn) Trailer() metadata.MD                                               { return nil }

func (c *cannedConn) NewStream(context.Context, *grpc.StreamDesc, string, ...grpc.CallOption) (grpc.ClientStream, error) {
	return c, nil
}

func (c *cannedConn) SendMsg(request any) (err error) {
	c.request, err = proto.Marshal(request.(proto.Message))
	return err
}

func (c *cannedConn) RecvMsg(reply any) error {
	message, size := protowire.ConsumeBytes(c.data)
	if size < 0 {
		return io.EOF
	}
	c.data = c.data[size:]
	return proto.Unmarshal(message, reply.(proto.Message))
}

func framed(responses ...*sglangpb.GenerateResponse) (data []byte) {
	for _, response := range responses {
		message, _ := proto.Marshal(response)
		data = protowire.AppendBytes(data, message)
	}
	return data
}

func requestOf(bits uint8) Request {
	on := func(bit int) int { return int(bits >> bit & 1) }
	return Request{
		InputIDs: []uint32{1, 2, 3}, N: 1 + on(0), Logprobs: on(1) == 1, TopLogprobs: on(2), PromptLogprobs: on(3) == 1,
		PromptLogprobsFrom: 2 * on(4), TokenIDsLogprob: make([]uint32, on(5)), MaxNewTokens: Ptr(8 - 8*on(6)),
	}
}

func FuzzDemux(f *testing.F) {
	protocols := []Protocol{SGLang, SGLangSMG, SGLang056, SGLang053RC2, VLLM}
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
	f.Fuzz(func(t *testing.T, protocol, bits uint8, data []byte) {
		client := NewClient(&cannedConn{data: data}, WithProtocol(protocols[int(protocol)%len(protocols)]), WithMaxRetries(0))
		request := requestOf(bits)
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
			if sample.Index != index || !slices.Equal(sample.TokenIDs, tokens[index]) || result.Usage.CompletionTokens != total {
				t.Fatalf("the events add up to %v, but the result is %+v", tokens, result)
			}
		}
	})
}
