package fakeworker

import (
	"math"

	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

// logprob is a true distribution: the token that stands at a position has half of the probability,
// and the others share the rest.
func logprob(actual, id uint32) float32 {
	if id == actual {
		return -math.Ln2
	}
	return float32(math.Log(0.5 / (vocabSize - 1)))
}

func row(actual uint32, ids []uint32) *sglangpb.TopLogProbs {
	row := &sglangpb.TopLogProbs{TokenIds: ids}
	for _, id := range ids {
		row.Values = append(row.Values, logprob(actual, id))
	}
	return row
}

func topRow(actual uint32, count int32) *sglangpb.TopLogProbs {
	ids := make([]uint32, count)
	for i := range ids {
		ids[i] = (actual + uint32(i)) % vocabSize
	}
	return row(actual, ids)
}

func outputLogprobs(r *sglangpb.GenerateRequest, ids []uint32) *sglangpb.OutputLogProbs {
	if !r.ReturnLogprob {
		return nil
	}
	logprobs := &sglangpb.OutputLogProbs{TokenIds: ids}
	for _, id := range ids {
		logprobs.TokenLogprobs = append(logprobs.TokenLogprobs, logprob(id, id))
		if r.TopLogprobsNum > 0 {
			logprobs.TopLogprobs = append(logprobs.TopLogprobs, topRow(id, r.TopLogprobsNum))
		}
		if len(r.TokenIdsLogprob) > 0 {
			logprobs.TokenIdsLogprobs = append(logprobs.TokenIdsLogprobs, row(id, r.TokenIdsLogprob))
		}
	}
	return logprobs
}

func inputLogprobs(r *sglangpb.GenerateRequest) *sglangpb.InputLogProbs {
	if !r.ReturnLogprob || r.LogprobStartLen < 0 {
		return nil
	}
	logprobs := &sglangpb.InputLogProbs{TokenIds: r.Tokenized.InputIds[r.LogprobStartLen:]}
	for i, id := range logprobs.TokenIds {
		value, top := &sglangpb.InputTokenLogProb{}, &sglangpb.TopLogProbs{}
		if i > 0 {
			value.Value, top = proto.Float32(logprob(id, id)), topRow(id, r.TopLogprobsNum)
		}
		logprobs.TokenLogprobs = append(logprobs.TokenLogprobs, value)
		if r.TopLogprobsNum > 0 {
			logprobs.TopLogprobs = append(logprobs.TopLogprobs, top)
		}
	}
	return logprobs
}
