package fakeworker

import (
	"cmp"
	"context"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

// The fake reports the pool that sim has by default. It never makes a call wait for KV.
const poolTokens = 1 << 18

var loadSections = []string{"core", "memory", "spec", "lora", "disagg", "queues", "all"}

// GetLoads has nothing to tell in the sections other than the core.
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
	load := w.reportedLoad()
	reply.DpRankCount, reply.Loads = 1, []*sglangpb.SchedulerLoad{load}
	reply.Aggregate = &sglangpb.AggregateMetrics{
		TotalRunningReqs: load.NumRunningReqs, TotalWaitingReqs: load.NumWaitingReqs, TotalReqs: load.NumTotalReqs,
		AvgTokenUsage: load.TokenUsage, AvgThroughput: load.GenThroughput, AvgUtilization: load.Utilization,
	}
	return reply, nil
}

// reportedLoad takes each figure from the script if that has one.
func (w *worker) reportedLoad() *sglangpb.SchedulerLoad {
	w.mu.Lock()
	defer w.mu.Unlock()
	var running, waiting, held, waitingTokens, used uint32
	for _, open := range w.journal.open {
		if open.claim.granted != nil {
			waiting, waitingTokens = waiting+1, waitingTokens+uint32(open.promptTokens)
			continue
		}
		if held += uint32(open.claim.places); open.claim.places == 0 {
			running++
		}
		used = min(used+uint32(open.promptTokens)+open.entry.OutputTokens, poolTokens)
	}
	placed := uint32(min(int(held), w.config.MaxRunning))
	running, waiting = running+placed, waiting+held-placed
	usage, given := float64(used)/poolTokens, cmp.Or(w.script.load, &adminpb.ReportedLoad{})
	running, waiting, usage = *cmp.Or(given.Running, &running), *cmp.Or(given.Waiting, &waiting), *cmp.Or(given.TokenUsage, &usage)
	return &sglangpb.SchedulerLoad{
		NumRunningReqs: int32(running), NumWaitingReqs: int32(waiting), NumTotalReqs: int32(running + waiting),
		NumWaitingUncachedTokens: int32(*cmp.Or(given.WaitingTokens, &waitingTokens)),
		NumUsedTokens:            int32(usage * poolTokens), MaxTotalNumTokens: poolTokens, TokenUsage: usage,
		MaxRunningRequests: int32(w.config.MaxRunning), GenThroughput: given.GetTokensPerS(),
		Utilization: max(usage, min(float64(running)/float64(w.config.MaxRunning), 1)),
	}
}
