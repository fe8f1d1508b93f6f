package scheduler

import (
	"cmp"
	"context"
	"maps"

	"google.golang.org/grpc/codes"

	apipb "example.com/sglang-scheduler/bindings/golang/gen/sglang_api_v1"
	"example.com/sglang-scheduler/bindings/golang/internal/optional"
)

func (sglangAPICodec) abort(ctx context.Context, l *link, requestID string) (bool, error) {
	reply, err := unary[apipb.AbortResponse](ctx, l, "Abort", &apipb.AbortRequest{Rid: requestID})
	return reply.GetSuccess(), err
}

func (sglangAPICodec) health(ctx context.Context, l *link) (Health, error) {
	reply, err := unary[apipb.HealthCheckResponse](ctx, l, "HealthCheck", &apipb.HealthCheckRequest{})
	return Health{Healthy: reply.GetHealthy()}, err
}

// modelInfo makes two calls, since the context's length is among the server's settings.
func (sglangAPICodec) modelInfo(ctx context.Context, l *link) (ModelInfo, error) {
	model, err := unary[apipb.GetModelInfoResponse](ctx, l, "GetModelInfo", &apipb.GetModelInfoRequest{})
	if err != nil {
		return ModelInfo{}, err
	}
	server, err := unary[apipb.GetServerInfoResponse](ctx, l, "GetServerInfo", &apipb.GetServerInfoRequest{})
	if err != nil && !isMissing(err) {
		return ModelInfo{}, err
	}
	info := ModelInfo{
		ModelPath:        model.ModelPath,
		TokenizerPath:    model.TokenizerPath,
		ServedModelName:  model.ServedModelName,
		ModelType:        model.GetModelType(),
		Architectures:    model.Architectures,
		WeightVersion:    model.GetWeightVersion(),
		IsGeneration:     model.IsGeneration,
		MaxContextLength: int(server.GetMaxContextLength()),
		BOSTokenID:       -1,
		PadTokenID:       -1,
	}
	const outputRoom = 6 // The longest prompt is this much shorter than the context.
	if room := min(info.MaxContextLength, cmp.Or(int(server.GetMaxTotalNumTokens()), info.MaxContextLength)); room > outputRoom {
		info.MaxReqInputLen = room - outputRoom
	}
	err = parseModelJSON(model.GetPreferredSamplingParams(), &info.DefaultSampling)
	return info, err
}

func (sglangAPICodec) serverInfo(ctx context.Context, l *link) (ServerInfo, error) {
	reply, err := unary[apipb.GetServerInfoResponse](ctx, l, "GetServerInfo", &apipb.GetServerInfoRequest{})
	if err != nil {
		return ServerInfo{}, err
	}
	return ServerInfo{
		ServerArgs:        fieldsByName(reply),
		SchedulerInfo:     map[string]any{},
		Version:           reply.Version,
		ServerType:        "sglang",
		MaxTotalNumTokens: int(reply.GetMaxTotalNumTokens()),
	}, nil
}

// traits adds the one flag that this service lists with the model.
func (sglangAPICodec) traits(ctx context.Context, l *link, info ServerInfo) (*traits, error) {
	flags := map[string]any{}
	maps.Copy(flags, info.ServerArgs)
	model, err := unary[apipb.GetModelInfoResponse](ctx, l, "GetModelInfo", &apipb.GetModelInfoRequest{})
	if err == nil {
		flags["reasoning_parser"] = model.GetReasoningParser()
	} else if !isMissing(err) {
		return nil, err
	}
	return &traits{flags: flags}, nil
}

func (sglangAPICodec) startProfile(ctx context.Context, l *link, options ProfileOptions) (string, error) {
	request := &apipb.StartProfileRequest{
		OutputDir:      optional.UnlessZero(options.OutputDir),
		StartStep:      optional.UnlessZero(int64(options.StartStep)),
		NumSteps:       optional.UnlessZero(int64(options.NumSteps)),
		WithStack:      options.WithStack,
		RecordShapes:   options.RecordShapes,
		ProfileByStage: options.ByStage,
	}
	if len(options.Activities) > 0 {
		request.Activities = &apipb.StringList{Items: options.Activities}
	}
	reply, err := succeeded(unary[apipb.ProfileResponse](ctx, l, "StartProfile", request))
	return reply.GetMessage(), err
}

func (sglangAPICodec) stopProfile(ctx context.Context, l *link) (string, error) {
	reply, err := succeeded(unary[apipb.ProfileResponse](ctx, l, "StopProfile", &apipb.StopProfileRequest{}))
	return reply.GetMessage(), err
}

func (sglangAPICodec) loadLoRA(ctx context.Context, l *link, adapter LoRA) error {
	return updateAdapters(ctx, l, "LoadLoraAdapter", &apipb.LoadLoraAdapterRequest{
		LoraName: adapter.Name, LoraPath: adapter.Path, Pinned: adapter.Pinned,
	})
}

func (sglangAPICodec) unloadLoRA(ctx context.Context, l *link, id string) error {
	return updateAdapters(ctx, l, "UnloadLoraAdapter", &apipb.UnloadLoraAdapterRequest{LoraName: id})
}

func updateAdapters(ctx context.Context, l *link, method string, request any) error {
	reply, err := unary[apipb.LoraUpdateResponse](ctx, l, method, request)
	if err == nil && !reply.Success {
		return &ServerError{Code: codes.FailedPrecondition, Message: reply.GetErrorMessage()}
	}
	return err
}
