package fakeworker

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

// The model sim has vectors of the same size.
const embeddingSize = 32

var errAborted = status.Error(codes.Aborted, "the request was aborted")

func (w *worker) Embed(ctx context.Context, request *sglangpb.EmbedRequest) (*sglangpb.EmbedResponse, error) {
	c := &openCall{w: w, ctx: ctx}
	if err := c.admit(describe(ctx, "Embed", request), func() error { return checkEmbed(request) }); err != nil {
		return nil, err
	}
	c.sleep(c.rule.DelayS)
	if refusal := c.takePlaces(1, 0); refusal != nil {
		c.record(*refusal)
		return nil, refusal.err
	}
	if c.rule.StallAfterTokens != nil && !failsAtOnce(c.rule) && !c.isOver() {
		c.stall()
	}
	c.awaitResume()
	reply := &sglangpb.EmbedResponse{RequestId: request.RequestId}
	end := ending{outcome: "finished"}
	switch {
	case ctx.Err() != nil:
		end = abandoned(ctx)
	case c.journaled.aborted.Err() != nil:
		end = ending{outcome: "aborted", err: errAborted}
	case c.rule.CutAfterTokens != nil: // A call with one reply cannot end with OK and no reply.
		end = ending{outcome: "fault", err: errAborted}
	case failsAfter(c.rule) != nil:
		end = c.fault()
		if c.rule.Error != nil {
			reply.Response = &sglangpb.EmbedResponse_Error{Error: &sglangpb.EmbedError{Message: end.message}}
		}
	default:
		ids := request.Tokenized.InputIds
		reply.Embedding = vectorFor(c.rule, ids)
		reply.EmbeddingDim, reply.PromptTokens = uint32(len(reply.Embedding)), uint32(len(ids))
		reply.Response = &sglangpb.EmbedResponse_Complete{Complete: &sglangpb.EmbedComplete{
			Embedding: reply.Embedding, EmbeddingDim: int32(reply.EmbeddingDim), PromptTokens: int32(len(ids)),
		}}
	}
	c.record(end)
	if end.err == errDrop {
		return &sglangpb.EmbedResponse{RequestId: dropText}, nil
	}
	return reply, end.err
}

func checkEmbed(r *sglangpb.EmbedRequest) error {
	ids := r.GetTokenized().GetInputIds()
	switch {
	case r.IsCrossEncoder, len(r.Texts) > 0:
		return errors.New("is_cross_encoder" + needsModel)
	case r.MmInputs != nil:
		return errors.New("mm_inputs" + needsModel)
	case r.DataParallelRank != 0:
		return errors.New("data_parallel_rank" + needsModel)
	case slices.ContainsFunc(r.TokenTypeIds, func(segment int32) bool { return segment != 0 }):
		return errors.New("token_type_ids" + needsModel)
	case len(r.TokenTypeIds) > 0 && len(r.TokenTypeIds) != len(ids):
		return fmt.Errorf("token_type_ids has %d entries for %d tokens", len(r.TokenTypeIds), len(ids))
	}
	return checkInput(r, contextLength)
}

func vectorFor(rule *adminpb.Rule, ids []uint32) (vector []float32) {
	if len(rule.Embedding) == 0 {
		return vectorOf(ids)
	}
	for _, value := range rule.Embedding {
		vector = append(vector, float32(value))
	}
	return vector
}

// vectorOf adds up a direction for each pair of neighbouring tokens, so that inputs which are spelt
// alike are near each other.
func vectorOf(ids []uint32) []float32 {
	var sum [embeddingSize]float64
	previous := uint32(vocabSize)
	for _, id := range ids {
		direction := rand.NewPCG(uint64(previous), uint64(id))
		for i := range sum {
			sum[i] += float64(int64(direction.Uint64()))
		}
		previous = id
	}
	var norm float64
	for _, value := range sum {
		norm = math.Hypot(norm, value)
	}
	vector := make([]float32, embeddingSize)
	for i, value := range sum {
		vector[i] = float32(value / norm)
	}
	return vector
}
