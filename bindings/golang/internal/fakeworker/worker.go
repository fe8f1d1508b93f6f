// Package fakeworker is the worker behind schedulertest.Fake. It serves the scheduler protocol and
// the admin service with no model, and gives rules the meaning that sglang-ref-server does.
package fakeworker

import (
	"context"
	"strings"
	"sync"

	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/protobuf/types/known/structpb"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

const (
	modelName = "fake"
	// The model tiny has the same context length.
	contextLength   = 16384
	maxMessageBytes = 256 << 20
)

// A worker serves the scheduler protocol. gRPC runs each call in a goroutine of its own, and those
// share only what mu guards.
type worker struct {
	sglangpb.UnimplementedSglangSchedulerServer

	config Config

	// mu guards what follows, and the journal's calls.
	mu      sync.Mutex
	script  script
	journal journal
	// resumed is nil unless the worker is paused, and is closed when that ends.
	resumed    chan struct{}
	isStopping bool
}

func (w *worker) HealthCheck(context.Context, *sglangpb.HealthCheckRequest) (*sglangpb.HealthCheckResponse, error) {
	if !w.isHealthy() {
		return &sglangpb.HealthCheckResponse{Message: defaultMessage}, nil
	}
	return &sglangpb.HealthCheckResponse{Healthy: true}, nil
}

func (w *worker) isHealthy() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return !w.script.unhealthy && !w.isStopping
}

func (w *worker) Abort(_ context.Context, request *sglangpb.AbortRequest) (*sglangpb.AbortResponse, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	c := w.journal.find(request.RequestId)
	if c == nil {
		return &sglangpb.AbortResponse{Message: "no such request is running"}, nil
	}
	c.abort()
	return &sglangpb.AbortResponse{Success: true}, nil
}

func (w *worker) GetModelInfo(context.Context, *sglangpb.GetModelInfoRequest) (*sglangpb.GetModelInfoResponse, error) {
	return &sglangpb.GetModelInfoResponse{
		ModelPath: modelName, TokenizerPath: modelName, ServedModelName: w.config.ServedModelName, IsGeneration: !w.config.IsEmbedding,
		VocabSize: vocabSize, MaxContextLength: contextLength, MaxReqInputLen: contextLength - 1,
		EosTokenIds: []int32{eosID}, BosTokenId: bosID, PadTokenId: padID,
	}, nil
}

func (w *worker) GetServerInfo(context.Context, *sglangpb.GetServerInfoRequest) (*sglangpb.GetServerInfoResponse, error) {
	var names []any
	for _, name := range strings.Fields(extensions) {
		names = append(names, name)
	}
	info, err := structpb.NewStruct(map[string]any{"extensions": names})
	return &sglangpb.GetServerInfoResponse{SchedulerInfo: info}, err
}

// health is grpc.health.v1, which gateways and orchestrators ask.
type health struct {
	grpc_health_v1.UnimplementedHealthServer
	w *worker
}

func (h health) Check(context.Context, *grpc_health_v1.HealthCheckRequest) (*grpc_health_v1.HealthCheckResponse, error) {
	if !h.w.isHealthy() {
		return &grpc_health_v1.HealthCheckResponse{Status: grpc_health_v1.HealthCheckResponse_NOT_SERVING}, nil
	}
	return &grpc_health_v1.HealthCheckResponse{Status: grpc_health_v1.HealthCheckResponse_SERVING}, nil
}
