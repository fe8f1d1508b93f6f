package scheduler

import (
	"context"

	"example.com/sglang-scheduler/bindings/golang/gen/vllm"
	"example.com/sglang-scheduler/bindings/golang/internal/dialect"
)

func (vllmCodec) embed(ctx context.Context, l *link, request *EmbedRequest) ([]float32, error) {
	reply, err := unary[vllmpb.EmbedResponse](ctx, l, "Embed", &vllmpb.EmbedRequest{
		RequestId: request.RequestID, Tokenized: &vllmpb.TokenizedInput{InputIds: request.InputIDs},
	})
	return reply.GetEmbedding(), err
}

// abort reports true for any id, since the reply does not say whether the server knew it.
func (vllmCodec) abort(ctx context.Context, l *link, requestID string) (bool, error) {
	_, err := unary[vllmpb.AbortResponse](ctx, l, "Abort", &vllmpb.AbortRequest{RequestIds: []string{requestID}})
	return err == nil, err
}

func (vllmCodec) health(ctx context.Context, l *link) (Health, error) {
	reply, err := unary[vllmpb.HealthCheckResponse](ctx, l, "HealthCheck", &vllmpb.HealthCheckRequest{})
	return Health{Healthy: reply.GetHealthy(), Message: reply.GetMessage()}, err
}

func (vllmCodec) modelInfo(ctx context.Context, l *link) (ModelInfo, error) {
	reply, err := unary[vllmpb.GetModelInfoResponse](ctx, l, "GetModelInfo", &vllmpb.GetModelInfoRequest{})
	if err != nil {
		return ModelInfo{}, err
	}
	info := ModelInfo{
		ModelPath:        reply.ModelPath,
		TokenizerPath:    reply.TokenizerPath,
		ServedModelName:  reply.ServedModelName,
		ModelType:        reply.ModelType,
		Architectures:    reply.Architectures,
		IsGeneration:     reply.IsGeneration,
		SupportsVision:   reply.SupportsVision,
		VocabSize:        int(reply.VocabSize),
		MaxContextLength: int(reply.MaxContextLength),
		MaxReqInputLen:   int(reply.MaxReqInputLen),
		EOSTokenIDs:      reply.EosTokenIds,
		BOSTokenID:       reply.BosTokenId,
		PadTokenID:       reply.PadTokenId,
	}
	err = parseModelJSON(reply.DefaultSamplingParamsJson, &info.DefaultSampling)
	return info, err
}

// serverInfo gives vLLM's configuration, which has a field for each setting, as ServerArgs.
func (vllmCodec) serverInfo(ctx context.Context, l *link) (ServerInfo, error) {
	reply, err := unary[vllmpb.GetServerInfoResponse](ctx, l, "GetServerInfo", &vllmpb.GetServerInfoRequest{})
	if err != nil {
		return ServerInfo{}, err
	}
	settings := fieldsByName(reply)
	for _, state := range []string{"active_requests", "is_paused", "server_type", "last_receive_timestamp", "uptime_seconds"} {
		delete(settings, state)
	}
	return ServerInfo{
		ServerArgs:     settings,
		SchedulerInfo:  map[string]any{},
		ActiveRequests: int(reply.ActiveRequests),
		IsPaused:       reply.IsPaused,
		LastOutput:     unixTime(reply.LastReceiveTimestamp),
		Uptime:         duration(reply.UptimeSeconds),
		ServerType:     reply.ServerType,
	}, nil
}

// traits goes by mm_processor, which only a server that reads media_refs sets.
func (vllmCodec) traits(_ context.Context, _ *link, info ServerInfo) (*traits, error) {
	found := &traits{flags: info.ServerArgs}
	if processor, _ := info.ServerArgs["mm_processor"].(string); processor != "" {
		found.extensions = []string{dialect.MediaRefs}
	}
	return found, nil
}

func (vllmCodec) loads(ctx context.Context, l *link, _ []string) (loads []Load, err error) {
	reply, err := unary[vllmpb.GetLoadsResponse](ctx, l, "GetLoads", &vllmpb.GetLoadsRequest{})
	for _, load := range reply.GetLoads() {
		loads = append(loads, Load{
			Rank:                  int(load.DpRank),
			RunningRequests:       int(load.NumRunningReqs),
			WaitingRequests:       int(load.NumWaitingReqs),
			MaxRunningRequests:    int(load.MaxRunningRequests),
			UsedTokens:            int(load.NumUsedTokens),
			MaxTotalTokens:        int(load.MaxTotalNumTokens),
			WaitingUncachedTokens: int(load.NumWaitingUncachedTokens),
			TokenUsage:            load.TokenUsage,
			CacheHitRate:          load.CacheHitRate,
			Utilization:           load.Utilization,
			TokensPerSecond:       load.GenThroughput,
		})
	}
	return loads, err
}
