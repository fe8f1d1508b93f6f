package scheduler

import (
	"context"
	"slices"

	"google.golang.org/protobuf/proto"
)

// A Load describes one data-parallel rank.
type Load struct {
	Rank               int
	RunningRequests    int
	WaitingRequests    int
	MaxRunningRequests int
	// UsedTokens counts what requests hold of a KV pool of MaxTotalTokens.
	UsedTokens     int
	MaxTotalTokens int
	// WaitingUncachedTokens counts the prompt tokens of queued requests that are still to be computed.
	WaitingUncachedTokens int
	// TokenUsage, CacheHitRate and Utilization are fractions.
	TokenUsage      float64
	CacheHitRate    float64
	Utilization     float64
	TokensPerSecond float64
	// A section holds its fields under the schema's names, with numbers as float64. It is nil if
	// the server left it out.
	Memory, Speculative, LoRA, Disaggregation, Queues map[string]any
}

// Loads returns each rank's load. By default it asks for every section; include narrows that to
// some of "core", "memory", "spec", "lora", "disagg" and "queues". vLLM has only the core.
func (c *Client) Loads(ctx context.Context, include ...string) ([]Load, error) {
	l, err := c.link(ctx)
	if err != nil {
		return nil, err
	}
	wantsSection := slices.ContainsFunc(include, func(name string) bool { return name != "core" && name != "all" })
	if err := l.allow(map[string]bool{"include": wantsSection}); err != nil {
		return nil, err
	}
	ranks, err := l.codec.loads(ctx, l, include)
	var loads []Load
	for _, load := range ranks {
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
			Memory:                decodeSection(load.Memory),
			Speculative:           decodeSection(load.Speculative),
			LoRA:                  decodeSection(load.Lora),
			Disaggregation:        decodeSection(load.Disaggregation),
			Queues:                decodeSection(load.Queues),
		})
	}
	return loads, err
}

func decodeSection(section proto.Message) map[string]any {
	message := section.ProtoReflect()
	if !message.IsValid() {
		return nil
	}
	values, fields := map[string]any{}, message.Descriptor().Fields()
	for i := range fields.Len() {
		value := message.Get(fields.Get(i)).Interface()
		if count, ok := value.(int32); ok {
			value = float64(count)
		}
		values[string(fields.Get(i).Name())] = value
	}
	return values
}
