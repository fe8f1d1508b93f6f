package scheduler_test

import (
	"fmt"
	"io"
	"slices"
	"testing"
	"time"

	"google.golang.org/grpc"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// BenchmarkStream reads one token per message over loopback. The server's sending is included in the
// times of both the stub and the client.
func BenchmarkStream(b *testing.B) {
	for _, tokens := range []int{10_000, 100_000} {
		for _, logprobs := range []bool{false, true} {
			conn := testserver.Connect(b, testserver.Serve(b, testserver.Worker{OnGenerate: repeatChunk(tokens, logprobs)}.Server()))
			client, name := scheduler.NewClient(conn, scheduler.WithProtocol(scheduler.SGLang)), fmt.Sprintf("tokens=%d/logprobs=%t", tokens, logprobs)
			measure(b, name, tokens,
				func(b *testing.B) int { return readWithStub(b, conn) },
				func(b *testing.B) int { return readWithClient(b, client, logprobs) })
		}
	}
}

// measure times the two in turns, so that a drift of the machine's speed falls on both alike.
func measure(b *testing.B, name string, tokens int, stub, client func(*testing.B) int) {
	b.Run(name, func(b *testing.B) {
		var stubTimes, ratios []float64
		for turn := 0; b.Loop(); turn++ {
			var times [2]float64
			for _, side := range []int{turn % 2, 1 - turn%2} {
				read, start := []func(*testing.B) int{stub, client}[side], time.Now()
				if got := read(b); got != tokens {
					b.Fatalf("read %d tokens", got)
				}
				times[side] = float64(time.Since(start)) / float64(tokens)
			}
			stubTimes, ratios = append(stubTimes, times[0]), append(ratios, times[1]/times[0])
		}
		b.ReportMetric(0, "ns/op")
		b.ReportMetric(median(stubTimes), "stub-ns/message")
		b.ReportMetric(median(ratios), "client/stub")
	})
}

func median(values []float64) float64 {
	slices.Sort(values)
	return (values[(len(values)-1)/2] + values[len(values)/2]) / 2
}

func repeatChunk(tokens int, logprobs bool) testserver.Handler {
	chunk := testserver.Chunk(0, 4077)
	chunk.RequestId = "0123456789abcdef0123456789abcdef"
	if !logprobs {
		chunk.GetChunk().OutputLogprobs = nil
	}
	return func(_ *sglangpb.GenerateRequest, stream testserver.Stream) error {
		// Encoded once, so that the server does not hide the reader's cost.
		var encoded grpc.PreparedMsg
		if err := encoded.Encode(stream, chunk); err != nil {
			return err
		}
		for range tokens {
			if err := stream.SendMsg(&encoded); err != nil {
				return err
			}
		}
		return stream.Send(testserver.Complete(0, uint32(tokens)))
	}
}

func readWithStub(b *testing.B, conn *grpc.ClientConn) (tokens int) {
	call, err := sglangpb.NewSglangSchedulerClient(conn).Generate(b.Context(), &sglangpb.GenerateRequest{Stream: true})
	check(b, err)
	for {
		response, err := call.Recv()
		if err == io.EOF {
			return tokens
		}
		if err != nil {
			b.Fatal(err)
		}
		tokens += len(response.GetChunk().GetTokenIds())
	}
}

func readWithClient(b *testing.B, client *scheduler.Client, logprobs bool) (tokens int) {
	request := scheduler.Request{InputIDs: prompt, Logprobs: logprobs, MaxNewTokens: scheduler.Ptr(scheduler.UntilContextFull)}
	for event, err := range client.Stream(b.Context(), request) {
		if err != nil {
			b.Fatal(err)
		}
		tokens += len(event.TokenIDs)
	}
	return tokens
}
