package scheduler

import (
	nativepb "example.com/sglang-scheduler/bindings/golang/gen/vllm_native"
)

var nativeReasons = map[nativepb.FinishInfo_FinishReason]string{
	nativepb.FinishInfo_LENGTH: "length", nativepb.FinishInfo_STOP: "stop", nativepb.FinishInfo_ABORTED: aborted,
}

// A nativeReader decodes vllm.Inference's replies. Only the request says whether their candidates are
// the likeliest tokens or named ones.
type nativeReader struct {
	link    *link
	request *generation
}

func (n nativeReader) decode(response *nativepb.GenerateResponse) (u update, known bool, err error) {
	if prompt := response.PromptInfo; prompt != nil {
		u.promptTokens, u.promptHasTop = int(prompt.NumPromptTokens), len(prompt.CandidateTokens) > 0
		if u.promptLogprobs, err = n.promptLogprobs(prompt); err != nil {
			return update{}, true, err
		}
	}
	output := response.Outputs
	if output == nil {
		return u, response.PromptInfo != nil, nil
	}
	u.tokenIDs, u.text, u.hasTop = output.TokenIds, output.Text, len(output.CandidateTokens) > 0
	if u.logprobs, err = n.tokenLogprobs(output); err != nil {
		return update{}, true, err
	}
	if end := output.FinishInfo; end.GetFinishReason() != nativepb.FinishInfo_NOT_FINISHED {
		u.finish, u.cachedTokens = nativeFinish(end), int(end.GetNumCachedTokens())
		if len(u.logprobs) > 0 {
			u.finish.nextTokenLogprobs = u.logprobs[0].Requested
		}
	}
	return u, true, nil
}

func (n nativeReader) tokenLogprobs(output *nativepb.SequenceOutput) ([]TokenLogprob, error) {
	ids, values, rows := output.TokenIds, output.Logprobs, output.CandidateTokens
	if !n.request.wantsLogprobs() || len(ids) == 0 {
		return nil, nil
	}
	if len(values) == 0 {
		return nil, n.link.ignored("Logprobs")
	}
	if len(values) != len(ids) || len(rows) > 0 && len(rows) != len(ids) {
		return nil, protocolErrorf("output logprobs hold %d ids, %d values and %d rows", len(ids), len(values), len(rows))
	}
	records := make([]TokenLogprob, len(ids))
	for i, id := range ids {
		records[i] = TokenLogprob{TokenID: id, Logprob: float64(values[i])}
		if len(n.request.TokenIDsLogprob) > 0 {
			records[i].Requested = nativeRow(rows, i)
		} else {
			records[i].Top = bestFirst(nativeRow(rows, i))
		}
	}
	return records, nil
}

// promptLogprobs drops the 0 that stands at the first position. A prompt of one token gets not even that.
func (n nativeReader) promptLogprobs(prompt *nativepb.PromptInfo) ([]PromptLogprob, error) {
	ids, values, rows := prompt.TokenIds, prompt.Logprobs, prompt.CandidateTokens
	if len(ids) == 0 && n.request.knowsPromptIDs() {
		ids = n.request.InputIDs
	}
	if !n.request.scoresPrompt() || len(values) == 0 && len(ids) != 1 {
		return nil, nil
	}
	if n.request.TopLogprobs == 0 {
		rows = nil
	}
	if len(ids) != max(len(values), 1) || len(rows) > 0 && len(rows) != len(ids) {
		return nil, protocolErrorf("prompt logprobs hold %d ids, %d values and %d top rows", len(ids), len(values), len(rows))
	}
	records := make([]PromptLogprob, len(ids))
	for i, id := range ids {
		if records[i].TokenID = id; i > 0 {
			records[i].Logprob, records[i].Top = Ptr(float64(values[i])), bestFirst(nativeRow(rows, i))
		}
	}
	return records, nil
}

// nativeRow returns nil if there are no rows, or if row i is empty.
func nativeRow(rows []*nativepb.CandidateTokenInfo, i int) []Candidate {
	if len(rows) == 0 {
		return nil
	}
	return mapped(rows[i].Tokens, func(token *nativepb.CandidateTokenInfo_TokenInfo) Candidate {
		return Candidate{TokenID: token.Id, Logprob: float64(token.Logprob)}
	})
}

func nativeFinish(info *nativepb.FinishInfo) *finish {
	end := &finish{
		totalTokens: int(info.NumOutputTokens), reason: nativeReasons[info.FinishReason], matchedStop: info.GetStopString(),
		weightVersions: mapped(info.WeightVersions.GetSpans(), (*nativepb.WeightVersionSpan).GetVersion),
	}
	if end.reason == "" {
		end.reason = "unknown"
	}
	switch matched := info.StopReason.(type) {
	case *nativepb.FinishInfo_StopTokenId:
		end.matchedTokenID = Ptr(matched.StopTokenId)
	case *nativepb.FinishInfo_EosTokenId:
		end.matchedTokenID = Ptr(matched.EosTokenId)
	}
	return end
}
