package scheduler

import (
	"context"
	"slices"
)

// A Load says how busy one data-parallel rank is. A worker without data parallelism has one rank.
type Load struct {
	// Rank is the rank's number, from 0.
	Rank int
	// RunningRequests counts the requests that are being computed now.
	RunningRequests int
	// WaitingRequests counts the requests in the queue.
	WaitingRequests int
	// MaxRunningRequests is how many requests may run at once.
	MaxRunningRequests int
	// UsedTokens counts the tokens that requests hold in the KV cache, which has room for MaxTotalTokens.
	UsedTokens     int
	MaxTotalTokens int
	// WaitingUncachedTokens counts the prompt tokens of queued requests that are still to be computed.
	WaitingUncachedTokens int
	// TokenUsage, CacheHitRate and Utilization are fractions.
	TokenUsage   float64
	CacheHitRate float64
	Utilization  float64
	// TokensPerSecond is the recent rate of generation, over all requests.
	TokensPerSecond float64
	// Memory, Speculative, LoRA, Disaggregation and Queues are the optional sections of the report. Each
	// holds its fields under the schema's names, with numbers as float64, or is nil if the server left it
	// out.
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
