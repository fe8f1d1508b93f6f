package fakeworker

import (
	"math"

	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

// The others keep this much of the probability even beside a certain token, so that no logprob is -Inf.
const leastRest = 1e-30

// A position is a true distribution: the token that stands there has a logprob, and the others share
// the rest of the probability.
type position struct {
	token   uint32
	logprob float64
}

// unscripted gives the token half of the probability.
func unscripted(token uint32) position { return position{token, -math.Ln2} }

func (p position) rest() float64 {
	return math.Log(max(-math.Expm1(p.logprob), leastRest) / (vocabSize - 1))
}

func (p position) row(ids []uint32) *sglangpb.TopLogProbs {
	row, rest := &sglangpb.TopLogProbs{TokenIds: ids}, p.rest()
	for _, id := range ids {
		value := rest
		if id == p.token {
			value = p.logprob
		}
		row.Values = append(row.Values, float32(value))
	}
	return row
}

func (p position) topRow(count int32) *sglangpb.TopLogProbs {
	first := p.token
	if p.logprob < p.rest() {
		first++ // The token itself comes last.
	}
	ids := make([]uint32, count)
	for i := range ids {
		ids[i] = (first + uint32(i)) % vocabSize
	}
	return p.row(ids)
}

// outputLogprobs covers the sample's tokens from start up to end.
func (s *sample) outputLogprobs(start, end int) *sglangpb.OutputLogProbs {
	r := s.request
	if !r.ReturnLogprob {
		return nil
	}
	logprobs := &sglangpb.OutputLogProbs{TokenIds: s.ids[start:end]}
	for at := start; at < end; at++ {
		p := unscripted(s.ids[at])
		if len(s.logprobs) > 0 {
			p.logprob = s.logprobs[at%len(s.logprobs)]
		}
		logprobs.TokenLogprobs = append(logprobs.TokenLogprobs, float32(p.logprob))
		if r.TopLogprobsNum > 0 {
			logprobs.TopLogprobs = append(logprobs.TopLogprobs, p.topRow(r.TopLogprobsNum))
		}
		if len(r.TokenIdsLogprob) > 0 {
			logprobs.TokenIdsLogprobs = append(logprobs.TokenIdsLogprobs, p.row(r.TokenIdsLogprob))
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
			p := unscripted(id)
			value.Value, top = proto.Float32(float32(p.logprob)), p.topRow(r.TopLogprobsNum)
		}
		logprobs.TokenLogprobs = append(logprobs.TokenLogprobs, value)
		if r.TopLogprobsNum > 0 {
			logprobs.TopLogprobs = append(logprobs.TopLogprobs, top)
		}
	}
	return logprobs
}
