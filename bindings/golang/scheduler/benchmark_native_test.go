package scheduler_test

import (
	"fmt"
	"io"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	apipb "example.com/sglang-scheduler/bindings/golang/gen/sglang_api_v1"
	nativepb "example.com/sglang-scheduler/bindings/golang/gen/vllm_native"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// A cumulative stream's bytes grow with the square of this.
const nativeTokens = 2000

// BenchmarkNativeStream is BenchmarkStream for the engines' own services.
func BenchmarkNativeStream(b *testing.B) {
	readAPI := func(b *testing.B, conn *grpc.ClientConn) int {
		call, err := apipb.NewSglangServiceClient(conn).Generate(b.Context(), &apipb.GenerateRequest{})
		return countReplies(b, call, err)
	}
	readVLLM := func(b *testing.B, conn *grpc.ClientConn) int {
		call, err := nativepb.NewInferenceClient(conn).GenerateStream(b.Context(), &nativepb.GenerateRequest{})
		return countReplies(b, call, err)
	}
	for _, form := range []struct {
		name     string
		protocol scheduler.Protocol
		reply    func(total int, logprobs bool) proto.Message
		stub     func(*testing.B, *grpc.ClientConn) int
	}{
		{"cumulative", scheduler.SGLangAPIV1, func(total int, logprobs bool) proto.Message { return frameOf(total, total, logprobs) }, readAPI},
		{"incremental", scheduler.SGLangAPIV1, func(total int, logprobs bool) proto.Message { return frameOf(1, total, logprobs) }, readAPI},
		{"vllm", scheduler.VLLMNative, outputOf, readVLLM},
	} {
		for _, logprobs := range []bool{false, true} {
			var answer testserver.Answer
			for i := range nativeTokens {
				// Encoded once, so that the server does not hide the reader's cost.
				data, err := proto.Marshal(form.reply(i+1, logprobs))
				check(b, err)
				encoded := &emptypb.Empty{}
				encoded.ProtoReflect().SetUnknown(data)
				answer.Replies = append(answer.Replies, encoded)
			}
			conn := testserver.Connect(b, testserver.Serve(b, testserver.Answers{"Generate": answer, "GenerateStream": answer}.Server()))
			client, name := scheduler.NewClient(conn, scheduler.WithProtocol(form.protocol)), fmt.Sprintf("%s/logprobs=%t", form.name, logprobs)
			measure(b, name, nativeTokens,
				func(b *testing.B) int { return form.stub(b, conn) },
				func(b *testing.B) int { return readWithClient(b, client, logprobs) })
		}
	}
}

// frameOf returns a frame that holds the last count of total tokens.
func frameOf(count, total int, logprobs bool) proto.Message {
	meta, ids, entries := &apipb.GenerateMetaInfo{CompletionTokens: uint64(total)}, &apipb.TokenIds{}, &apipb.LogprobEntries{}
	var text []byte
	for range count {
		ids.Ids, text = append(ids.Ids, 4077), append(text, " one"...)
		entries.Entries = append(entries.Entries, &apipb.LogprobEntry{TokenId: 4077, Logprob: scheduler.Ptr(-1.0)})
	}
	if logprobs {
		meta.OutputTokenLogprobs = entries
	}
	if total == nativeTokens {
		meta.FinishReason = &apipb.FinishReason{Kind: &apipb.FinishReason_Length{}}
	}
	frame := &apipb.GenerateResponse{Text: string(text), OutputIds: ids, MetaInfo: meta}
	return &apipb.GenerateStreamItem{Item: &apipb.GenerateStreamItem_Frame{Frame: frame}}
}

func outputOf(total int, logprobs bool) proto.Message {
	output := &nativepb.SequenceOutput{NumTokens: 1, TokenIds: []uint32{4077}}
	if logprobs {
		output.Logprobs, output.Ranks = []float32{-1}, []uint32{1}
	}
	if total == nativeTokens {
		output.FinishInfo = &nativepb.FinishInfo{NumOutputTokens: nativeTokens, FinishReason: nativepb.FinishInfo_LENGTH}
	}
	return &nativepb.GenerateResponse{Outputs: output}
}

func countReplies[R any](b *testing.B, call grpc.ServerStreamingClient[R], err error) (count int) {
	for ; err == nil; count++ {
		_, err = call.Recv()
	}
	if err != io.EOF {
		b.Fatal(err)
	}
	return count - 1
}
