package fakeworker

import (
	"context"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

// The fake reports the sizes that sim has by default. It never makes a call wait for room.
const (
	poolTokens = 1 << 18
	maxRunning = 256
)

var loadSections = []string{"core", "memory", "spec", "lora", "disagg", "queues", "all"}

// GetLoads counts each open call as running, with its prompt and its output so far. The fake has
// nothing to tell in the other sections.
func (w *worker) GetLoads(_ context.Context, request *sglangpb.GetLoadsRequest) (*sglangpb.GetLoadsResponse, error) {
	for _, name := range request.Include {
		if !slices.Contains(loadSections, name) {
			return nil, status.Errorf(codes.InvalidArgument, "include: %q is not among %v", name, loadSections)
		}
	}
	reply := &sglangpb.GetLoadsResponse{Timestamp: time.Now().UTC().Format(time.RFC3339Nano), Aggregate: &sglangpb.AggregateMetrics{}}
	if request.GetDpRank() != 0 {
		return reply, nil
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	running, used := int32(len(w.journal.open)), 0
	for _, open := range w.journal.open {
		used += open.promptTokens + int(open.entry.OutputTokens)
	}
	used = min(used, poolTokens)
	usage := float64(used) / poolTokens
	reply.DpRankCount = 1
	reply.Loads = []*sglangpb.SchedulerLoad{{
		NumRunningReqs: running, NumTotalReqs: running, MaxRunningRequests: maxRunning,
		NumUsedTokens: int32(used), MaxTotalNumTokens: poolTokens, TokenUsage: usage,
	}}
	reply.Aggregate = &sglangpb.AggregateMetrics{TotalRunningReqs: running, TotalReqs: running, AvgTokenUsage: usage}
	return reply, nil
}
