package scheduler_test

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
)

type exampleWorker struct{ testserver.Worker }

func exampleServer() *grpc.Server {
	server := grpc.NewServer(grpc.WaitForHandlers(true))
	sglangpb.RegisterSglangSchedulerServer(server, exampleWorker{})
	return server
}

func (exampleWorker) Generate(request *sglangpb.GenerateRequest, stream testserver.Stream) error {
	if length := len(request.GetTokenized().GetInputIds()); length > 15 {
		return status.Errorf(codes.InvalidArgument, "the prompt has %d tokens, but the limit is 15", length)
	}
	return testserver.Count(request, stream)
}

func (exampleWorker) Embed(context.Context, *sglangpb.EmbedRequest) (*sglangpb.EmbedResponse, error) {
	return &sglangpb.EmbedResponse{Embedding: []float32{0.6, 0.8}}, nil
}

func (exampleWorker) HealthCheck(context.Context, *sglangpb.HealthCheckRequest) (*sglangpb.HealthCheckResponse, error) {
	return &sglangpb.HealthCheckResponse{Healthy: true}, nil
}

func (exampleWorker) SubscribeKvEvents(_ *sglangpb.SubscribeKvEventsRequest, stream sglangpb.SglangScheduler_SubscribeKvEventsServer) error {
	stored := &sglangpb.KvBlocksStored{Blocks: []*sglangpb.KvBlock{{TokenIds: prompt}}}
	return stream.Send(&sglangpb.KvEventBatch{Events: []*sglangpb.KvCacheEvent{{Data: &sglangpb.KvCacheEvent_Stored{Stored: stored}}}})
}
