package scheduler

import (
	"cmp"
	"math"
	"slices"
	"strconv"
	"strings"

	apipb "example.com/sglang-scheduler/bindings/golang/gen/sglang_api_v1"
)

// The service ends an aborted request with an error of this HTTP status.
const statusAborted = 499

// A frameReader turns the frames of one sglang.api.v1 call into updates that hold only what is new. It
// belongs to the goroutine that reads the call.
//
// A launch flag decides whether a frame repeats the sample from its start. The running count of tokens
// in each frame tells which it does, so a server that restarts with the other setting is read right too.
type frameReader struct {
	link    *link
	request *generation
	// tokens and textBytes count what has been passed on.
	tokens, textBytes int
	scoredPrompt      bool
}

func (f *frameReader) decode(item *apipb.GenerateStreamItem) (update, bool, error) {
	if failure := item.GetError(); failure != nil {
		if failure.GetError().GetCode() == statusAborted {
			return update{finish: &finish{reason: aborted}}, true, nil
		}
		return update{}, true, apiError(failure.GetError().GetCode(), failure.GetError().GetMessage())
	}
	if frame := item.GetFrame(); frame != nil {
		u, err := f.read(frame)
		return u, true, err
	}
	return update{}, false, nil
}

func apiError(httpStatus uint32, message string) error {
	return classify(ServerError{Code: codeOf(strconv.Itoa(int(httpStatus))), Message: message})
}

func (f *frameReader) read(frame *apipb.GenerateResponse) (u update, err error) {
	meta, ids, text := frame.GetMetaInfo(), frame.GetOutputIds().GetIds(), frame.GetText()
	switch total := meta.GetCompletionTokens(); {
	case total == uint64(f.tokens+len(ids)): // The frame holds only what is new.
	case total == uint64(len(ids)) && len(ids) >= f.tokens:
		ids, text = ids[f.tokens:], text[min(f.textBytes, len(text)):]
	case meta.GetFinishReason().GetAbort() != nil:
		u.finish, err = apiFinish(&apipb.GenerateMetaInfo{FinishReason: meta.FinishReason, WeightVersions: meta.WeightVersions})
		return u, err
	default:
		return update{}, protocolErrorf("a frame holds %d tokens after %d others, but counts %d in all", len(ids), f.tokens, total)
	}
	f.tokens, f.textBytes = f.tokens+len(ids), f.textBytes+len(text)
	if slices.ContainsFunc(ids, func(id int64) bool { return id < 0 || id > math.MaxUint32 }) {
		return update{}, protocolErrorf("a frame holds a token id that no vocabulary has")
	}

	u = update{tokenIDs: converted[uint32](ids), promptTokens: int(meta.GetPromptTokens()), cachedTokens: int(meta.GetCachedTokens())}
	if f.request.Text != "" {
		u.text = strings.Clone(text) // An event that is kept must not keep its whole frame.
	}
	if f.request.wantsLogprobs() && len(ids) > 0 {
		if len(meta.GetOutputTokenLogprobs().GetEntries()) == 0 {
			return update{}, f.link.ignored("Logprobs")
		}
		if u.logprobs, err = apiTokenLogprobs(meta, len(ids)); err != nil {
			return update{}, err
		}
		u.hasTop = len(meta.GetOutputTopLogprobs()) > 0
	}
	if !f.scoredPrompt && len(meta.GetInputTokenLogprobs().GetEntries()) > 0 {
		if u.promptLogprobs, err = apiPromptLogprobs(meta, frame.GetPromptTokenIds().GetIds()); err != nil {
			return update{}, err
		}
		f.scoredPrompt, u.promptHasTop = true, len(meta.InputTopLogprobs) > 0
	}
	if meta.GetFinishReason() != nil {
		u.finish, err = apiFinish(meta)
	}
	return u, err
}

// apiTokenLogprobs converts only the last count entries.
func apiTokenLogprobs(meta *apipb.GenerateMetaInfo, count int) ([]TokenLogprob, error) {
	entries := meta.GetOutputTokenLogprobs().GetEntries()
	top, requested := meta.OutputTopLogprobs, meta.OutputTokenIdsLogprobs
	if len(top) > 0 && len(top) != len(entries) || len(requested) > 0 && len(requested) != len(entries) {
		return nil, protocolErrorf("output logprobs hold %d values, %d top rows and %d requested rows", len(entries), len(top), len(requested))
	}
	records := make([]TokenLogprob, 0, count)
	for i := max(len(entries)-count, 0); i < len(entries); i++ {
		chosen := apiCandidate(entries[i])
		records = append(records, TokenLogprob{
			TokenID: chosen.TokenID, Logprob: chosen.Logprob, Top: bestFirst(apiRow(top, i)), Requested: apiRow(requested, i),
		})
	}
	return records, nil
}

// apiPromptLogprobs prefers the prompt's own ids, because an entry has 0 for the vocabulary's last.
func apiPromptLogprobs(meta *apipb.GenerateMetaInfo, promptIDs []int64) ([]PromptLogprob, error) {
	entries, top := meta.InputTokenLogprobs.Entries, meta.InputTopLogprobs
	if len(top) > 0 && len(top) != len(entries) {
		return nil, protocolErrorf("prompt logprobs hold %d values and %d top rows", len(entries), len(top))
	}
	records := make([]PromptLogprob, len(entries))
	for i, entry := range entries {
		records[i] = PromptLogprob{TokenID: uint32(entry.TokenId), Logprob: entry.Logprob, Top: bestFirst(apiRow(top, i))}
		if start := len(promptIDs) - len(entries); start >= 0 {
			records[i].TokenID = uint32(promptIDs[start+i])
		}
	}
	return records, nil
}

// apiRow returns nil if there are no rows, or if row i is empty.
func apiRow(rows []*apipb.NullableTopLogprobs, i int) []Candidate {
	if len(rows) == 0 {
		return nil
	}
	return mapped(rows[i].GetRow().GetEntries(), apiCandidate)
}

// apiCandidate takes a missing value for -Inf, which the service's JSON twin cannot hold.
func apiCandidate(entry *apipb.LogprobEntry) Candidate {
	return Candidate{TokenID: uint32(entry.TokenId), Logprob: valueOr(entry.Logprob, math.Inf(-1))}
}

func apiFinish(meta *apipb.GenerateMetaInfo) (*finish, error) {
	end := &finish{
		totalTokens: int(meta.CompletionTokens), reasoningTokens: int(meta.ReasoningTokens),
		weightVersions: mapped(meta.WeightVersions, (*apipb.WeightVersionSpan).GetVersion),
	}
	if end.weightVersions == nil && meta.GetWeightVersion() != "" {
		end.weightVersions = []string{meta.GetWeightVersion()}
	}
	if end.totalTokens == 0 {
		end.nextTokenLogprobs = apiRow(meta.OutputTokenIdsLogprobs, len(meta.OutputTokenIdsLogprobs)-1)
	}
	switch kind := meta.FinishReason.Kind.(type) {
	case *apipb.FinishReason_Length:
		end.reason = "length"
	case *apipb.FinishReason_Stop:
		end.reason, end.matchedStop = "stop", kind.Stop.GetMatched().GetStr()
		if matched, ok := kind.Stop.GetMatched().GetValue().(*apipb.Matched_Token); ok {
			end.matchedTokenID = Ptr(uint32(matched.Token))
		}
	case *apipb.FinishReason_Abort:
		// The engine also refuses a request this way, and then gives a status.
		if code := kind.Abort.GetStatusCode(); code >= 400 && code != statusAborted {
			return nil, apiError(code, kind.Abort.GetMessage())
		}
		end.reason = aborted
	default:
		end.reason = cmp.Or(meta.FinishReason.GetUnknown(), "unknown")
	}
	return end, nil
}
