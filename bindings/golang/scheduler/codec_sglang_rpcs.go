package scheduler

import (
	"cmp"
	"context"

	"google.golang.org/grpc/codes"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	rc2pb "example.com/sglang-scheduler/bindings/golang/gen/sglang_0_5_3rc2"
)

func (sglangCodec) embed(ctx context.Context, l *link, request *EmbedRequest) ([]float32, error) {
	message := &sglangpb.EmbedRequest{
		RequestId: request.RequestID, TokenTypeIds: request.Segments, MmInputs: sglangImages(request.Images),
	}
	if l.Unguarded && len(request.Segments) == 0 {
		// SGLang hands even an empty list to a BERT model, which dies of it.
		message.TokenTypeIds = make([]int32, len(request.InputIDs))
	}
	if request.Pair != nil {
		message.IsCrossEncoder, message.Texts = true, request.Pair[:]
	} else {
		message.Tokenized = &sglangpb.TokenizedInput{InputIds: request.InputIDs}
	}
	reply, err := unary[sglangpb.EmbedResponse](ctx, l, "Embed", message)
	if err != nil {
		return nil, err
	}
	if failure := reply.GetError(); failure != nil {
		return nil, classify(ServerError{Code: codes.Internal, Message: failure.GetMessage()})
	}
	if len(reply.Embedding) == 0 { // Servers before smg-grpc-proto 0.4.6 nest the vector.
		return reply.GetComplete().GetEmbedding(), nil
	}
	return reply.Embedding, nil
}

func (sglangCodec) abort(ctx context.Context, l *link, requestID string) (bool, error) {
	reply, err := unary[sglangpb.AbortResponse](ctx, l, "Abort", &sglangpb.AbortRequest{RequestId: requestID})
	return reply.GetSuccess(), err
}

func (sglangCodec) health(ctx context.Context, l *link) (Health, error) {
	var request any = &sglangpb.HealthCheckRequest{}
	if l.HealthNeedsPrompt { // The releases that want no prompt skip the field.
		request = &rc2pb.HealthCheckRequest{Tokenized: &rc2pb.TokenizedInput{InputIds: []uint32{0}}}
	}
	reply, err := unary[sglangpb.HealthCheckResponse](ctx, l, "HealthCheck", request)
	return Health{Healthy: reply.GetHealthy(), Message: reply.GetMessage()}, err
}

func (sglangCodec) modelInfo(ctx context.Context, l *link) (ModelInfo, error) {
	reply, err := unary[sglangpb.GetModelInfoResponse](ctx, l, "GetModelInfo", &sglangpb.GetModelInfoRequest{})
	if err != nil {
		return ModelInfo{}, err
	}
	info := ModelInfo{
		ModelPath:        reply.ModelPath,
		TokenizerPath:    reply.TokenizerPath,
		ServedModelName:  reply.ServedModelName,
		ModelType:        reply.ModelType,
		Architectures:    reply.Architectures,
		WeightVersion:    reply.WeightVersion,
		IsGeneration:     reply.IsGeneration,
		SupportsVision:   reply.SupportsVision,
		VocabSize:        int(reply.VocabSize),
		MaxContextLength: int(reply.MaxContextLength),
		MaxReqInputLen:   int(reply.MaxReqInputLen),
		EOSTokenIDs:      reply.EosTokenIds,
		BOSTokenID:       reply.BosTokenId,
		PadTokenID:       reply.PadTokenId,
		NumLabels:        int(reply.NumLabels),
	}
	err = cmp.Or(
		parseModelJSON(reply.Id2LabelJson, &info.Labels),
		parseModelJSON(reply.DefaultSamplingParamsJson, &info.DefaultSampling),
	)
	return info, err
}

func (sglangCodec) serverInfo(ctx context.Context, l *link) (ServerInfo, error) {
	reply, err := unary[sglangpb.GetServerInfoResponse](ctx, l, "GetServerInfo", &sglangpb.GetServerInfoRequest{})
	if err != nil {
		return ServerInfo{}, err
	}
	info := ServerInfo{
		ServerArgs:        reply.ServerArgs.AsMap(),
		SchedulerInfo:     reply.SchedulerInfo.AsMap(),
		ActiveRequests:    int(reply.ActiveRequests),
		IsPaused:          reply.IsPaused,
		LastOutput:        unixTime(reply.LastReceiveTimestamp),
		Uptime:            duration(reply.UptimeSeconds),
		Version:           reply.SglangVersion,
		ServerType:        reply.ServerType,
		MaxTotalNumTokens: int(reply.MaxTotalNumTokens),
	}
	for _, name := range reply.SchedulerInfo.GetFields()["extensions"].GetListValue().GetValues() {
		info.Extensions = append(info.Extensions, name.GetStringValue())
	}
	return info, nil
}

func (sglangCodec) loads(ctx context.Context, l *link, include []string) (loads []Load, err error) {
	reply, err := unary[sglangpb.GetLoadsResponse](ctx, l, "GetLoads", &sglangpb.GetLoadsRequest{Include: include})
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
			Memory:                fieldsByName(load.Memory),
			Speculative:           fieldsByName(load.Speculative),
			LoRA:                  fieldsByName(load.Lora),
			Disaggregation:        fieldsByName(load.Disaggregation),
			Queues:                fieldsByName(load.Queues),
		})
	}
	return loads, err
}

func (sglangCodec) loadLoRA(ctx context.Context, l *link, adapter LoRA) error {
	_, err := succeeded(unary[sglangpb.LoadLoRAAdapterResponse](ctx, l, "LoadLoRAAdapter", &sglangpb.LoadLoRAAdapterRequest{
		LoraId: adapter.ID, LoraName: adapter.Name, LoraPath: adapter.Path, Pinned: adapter.Pinned,
	}))
	return err
}

func (sglangCodec) unloadLoRA(ctx context.Context, l *link, id string) error {
	request := &sglangpb.UnloadLoRAAdapterRequest{LoraId: id}
	_, err := succeeded(unary[sglangpb.UnloadLoRAAdapterResponse](ctx, l, "UnloadLoRAAdapter", request))
	return err
}

func (sglangCodec) listLoRAs(ctx context.Context, l *link) (adapters []LoRA, err error) {
	request := &sglangpb.ListLoadedLoRAAdaptersRequest{}
	reply, err := unary[sglangpb.ListLoadedLoRAAdaptersResponse](ctx, l, "ListLoadedLoRAAdapters", request)
	for _, each := range reply.GetLoadedAdapters() {
		adapters = append(adapters, LoRA{ID: each.LoraId, Name: each.LoraName, Path: each.LoraPath, Pinned: each.Pinned})
	}
	return adapters, err
}
