package scheduler

import (
	"context"

	"google.golang.org/protobuf/types/known/structpb"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/gen/vllm"
)

func (vllmCodec) embed(ctx context.Context, l *link, request *sglangpb.EmbedRequest) (*sglangpb.EmbedResponse, error) {
	reply, err := unary[vllmpb.EmbedResponse](ctx, l, "Embed", &vllmpb.EmbedRequest{
		RequestId: request.RequestId, Tokenized: &vllmpb.TokenizedInput{InputIds: request.Tokenized.GetInputIds()},
	})
	return &sglangpb.EmbedResponse{Embedding: reply.GetEmbedding()}, err
}

func (vllmCodec) abort(ctx context.Context, l *link, requestID string) (bool, error) {
	_, err := unary[vllmpb.AbortResponse](ctx, l, "Abort", &vllmpb.AbortRequest{RequestIds: []string{requestID}})
	return err == nil, err
}

func (vllmCodec) modelInfo(ctx context.Context, l *link) (*sglangpb.GetModelInfoResponse, error) {
	reply, err := unary[vllmpb.GetModelInfoResponse](ctx, l, "GetModelInfo", &vllmpb.GetModelInfoRequest{})
	if err != nil {
		return nil, err
	}
	return &sglangpb.GetModelInfoResponse{
		ModelPath:                 reply.ModelPath,
		TokenizerPath:             reply.TokenizerPath,
		ServedModelName:           reply.ServedModelName,
		ModelType:                 reply.ModelType,
		Architectures:             reply.Architectures,
		IsGeneration:              reply.IsGeneration,
		SupportsVision:            reply.SupportsVision,
		VocabSize:                 int32(reply.VocabSize),
		MaxContextLength:          int32(reply.MaxContextLength),
		MaxReqInputLen:            reply.MaxReqInputLen,
		EosTokenIds:               reply.EosTokenIds,
		BosTokenId:                reply.BosTokenId,
		PadTokenId:                reply.PadTokenId,
		DefaultSamplingParamsJson: reply.DefaultSamplingParamsJson,
	}, nil
}

// serverInfo gives vLLM's configuration, which is a field for each setting, as server_args.
func (vllmCodec) serverInfo(ctx context.Context, l *link) (*sglangpb.GetServerInfoResponse, error) {
	reply, err := unary[vllmpb.GetServerInfoResponse](ctx, l, "GetServerInfo", &vllmpb.GetServerInfoRequest{})
	if err != nil {
		return nil, err
	}
	info := &sglangpb.GetServerInfoResponse{
		ActiveRequests: int32(reply.ActiveRequests), IsPaused: reply.IsPaused, ServerType: reply.ServerType,
		LastReceiveTimestamp: reply.LastReceiveTimestamp, UptimeSeconds: reply.UptimeSeconds,
	}
	settings := decodeSection(reply)
	for _, state := range []string{"active_requests", "is_paused", "server_type", "last_receive_timestamp", "uptime_seconds"} {
		delete(settings, state)
	}
	info.ServerArgs, err = structpb.NewStruct(settings)
	return info, err
}

func (vllmCodec) loads(ctx context.Context, l *link, _ []string) (loads []*sglangpb.SchedulerLoad, err error) {
	reply, err := unary[vllmpb.GetLoadsResponse](ctx, l, "GetLoads", &vllmpb.GetLoadsRequest{})
	for _, load := range reply.GetLoads() {
		loads = append(loads, &sglangpb.SchedulerLoad{
			DpRank:                   load.DpRank,
			NumRunningReqs:           load.NumRunningReqs,
			NumWaitingReqs:           load.NumWaitingReqs,
			MaxRunningRequests:       load.MaxRunningRequests,
			NumUsedTokens:            load.NumUsedTokens,
			MaxTotalNumTokens:        load.MaxTotalNumTokens,
			NumWaitingUncachedTokens: load.NumWaitingUncachedTokens,
			TokenUsage:               load.TokenUsage,
			CacheHitRate:             load.CacheHitRate,
			Utilization:              load.Utilization,
			GenThroughput:            load.GenThroughput,
		})
	}
	return loads, err
}
