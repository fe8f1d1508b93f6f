package scheduler

import (
	"context"
	"slices"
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
	if l.LoadsTimeOut {
		return nil, l.absentRPC("GetLoads", "its servers lack it or never answer it")
	}
	wantsSection := slices.ContainsFunc(include, func(name string) bool { return name != "core" && name != "all" })
	if err := l.allow(optionSet{"include": wantsSection}); err != nil {
		return nil, err
	}
	loads, err := l.codec.loads(ctx, l, include)
	for i, load := range loads {
		if load.Disaggregation["mode"] == "null" { // A plain worker says this.
			loads[i].Disaggregation = nil
		}
	}
	return loads, err
}
