package scheduler

import (
	"context"

	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	nativepb "example.com/sglang-scheduler/bindings/golang/gen/vllm_native"
	"example.com/sglang-scheduler/bindings/golang/internal/dialect"
)

const control = dialect.VLLMControlService + "/"

// abort reports true for any id, since the reply does not say whether the server knew it.
func (vllmNativeCodec) abort(ctx context.Context, l *link, requestID string) (bool, error) {
	_, err := unary[nativepb.AbortResponse](ctx, l, control+"Abort", &nativepb.AbortRequest{RequestIds: []string{requestID}})
	return err == nil, err
}

func (vllmNativeCodec) health(ctx context.Context, l *link) (Health, error) {
	reply, err := unary[healthpb.HealthCheckResponse](ctx, l, "grpc.health.v1.Health/Check", &healthpb.HealthCheckRequest{})
	if err != nil {
		return Health{}, err
	}
	return Health{Healthy: reply.Status == healthpb.HealthCheckResponse_SERVING, Message: reply.Status.String()}, nil
}

// modelInfo makes two calls, since the context's length is among the server's settings.
func (vllmNativeCodec) modelInfo(ctx context.Context, l *link) (ModelInfo, error) {
	model, err := unary[nativepb.ModelInfo](ctx, l, control+"GetModelInfo", &nativepb.GetModelInfoRequest{})
	if err != nil {
		return ModelInfo{}, err
	}
	server, err := unary[nativepb.ServerInfo](ctx, l, control+"GetServerInfo", &nativepb.GetServerInfoRequest{})
	if err != nil && !isMissing(err) {
		return ModelInfo{}, err
	}
	return ModelInfo{
		ModelPath:        model.ModelId,
		TokenizerPath:    model.ModelId,
		ServedModelName:  model.ServedModelName,
		IsGeneration:     true,
		SupportsVision:   model.SupportsMultimodal,
		MaxContextLength: int(server.GetMaxModelLen()),
		MaxReqInputLen:   max(int(server.GetMaxModelLen())-1, 0),
		BOSTokenID:       -1,
		PadTokenID:       -1,
	}, nil
}

func (vllmNativeCodec) serverInfo(ctx context.Context, l *link) (ServerInfo, error) {
	reply, err := unary[nativepb.ServerInfo](ctx, l, control+"GetServerInfo", &nativepb.GetServerInfoRequest{})
	if err != nil {
		return ServerInfo{}, err
	}
	return ServerInfo{
		ServerArgs:        fieldsByName(reply),
		SchedulerInfo:     map[string]any{},
		Version:           reply.EngineVersion,
		ServerType:        "vllm",
		MaxTotalNumTokens: int(reply.TotalKvBlocks) * int(reply.KvBlockSize),
	}, nil
}

func (vllmNativeCodec) loadLoRA(ctx context.Context, l *link, adapter LoRA) error {
	request := &nativepb.LoadLoraRequest{LoraName: adapter.Name, SourcePath: adapter.Path}
	_, err := unary[nativepb.LoadLoraResponse](ctx, l, control+"LoadLora", request)
	return err
}

func (vllmNativeCodec) unloadLoRA(ctx context.Context, l *link, id string) error {
	_, err := unary[nativepb.UnloadLoraResponse](ctx, l, control+"UnloadLora", &nativepb.UnloadLoraRequest{LoraName: id})
	return err
}

func (vllmNativeCodec) listLoRAs(ctx context.Context, l *link) ([]LoRA, error) {
	reply, err := unary[nativepb.ListLorasResponse](ctx, l, control+"ListLoras", &nativepb.ListLorasRequest{})
	return mapped(reply.GetAdapters(), func(adapter *nativepb.LoraAdapter) LoRA {
		return LoRA{ID: adapter.LoraName, Name: adapter.LoraName, Path: adapter.SourcePath}
	}), err
}
