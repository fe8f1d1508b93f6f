package scheduler

import (
	"cmp"
	"slices"

	"google.golang.org/grpc/codes"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

// An update is one message about one sample, free of the wire format.
type update struct {
	index          int
	tokenIDs       []uint32
	logprobs       []TokenLogprob // of the last len(logprobs) tokens
	promptLogprobs []PromptLogprob
	hasTop         bool // whether logprobs came with top rows, which may be empty
	promptHasTop   bool
	promptTokens   int
	cachedTokens   int
	ending         *ending // nil in a chunk
}

// An ending holds what only a sample's last message says.
type ending struct {
	totalTokens       int
	finishReason      string
	matchedTokenID    *uint32
	matchedStop       string
	nextTokenLogprobs []Candidate
	reasoningTokens   int
	hiddenStates      [][]float32
}

// decodeResponse reports false for a kind of message that it does not know.
func decodeResponse(response *sglangpb.GenerateResponse) (update, bool, error) {
	var decoded update
	var err error
	switch body := response.Response.(type) {
	case *sglangpb.GenerateResponse_Chunk:
		decoded, err = decodeMessage(body.Chunk, body.Chunk.GetTokenIds())
	case *sglangpb.GenerateResponse_Complete:
		decoded, err = decodeComplete(body.Complete)
	case *sglangpb.GenerateResponse_Error:
		err = classify(ServerError{Code: codeOf(body.Error.GetHttpStatusCode()), Message: body.Error.GetMessage()})
	default:
		return update{}, false, nil
	}
	return decoded, err == nil, err
}

// sampleMessage is what chunks and completes have in common.
type sampleMessage interface {
	GetIndex() uint32
	GetPromptTokens() uint32
	GetCachedTokens() uint32
	GetOutputLogprobs() *sglangpb.OutputLogProbs
	GetInputLogprobs() *sglangpb.InputLogProbs
}

func decodeMessage(message sampleMessage, tokenIDs []uint32) (update, error) {
	logprobs, outputErr := decodeOutputLogprobs(message.GetOutputLogprobs())
	promptLogprobs, inputErr := decodeInputLogprobs(message.GetInputLogprobs())
	return update{
		index:          int(message.GetIndex()),
		tokenIDs:       tokenIDs,
		logprobs:       logprobs,
		promptLogprobs: promptLogprobs,
		hasTop:         len(message.GetOutputLogprobs().GetTopLogprobs()) > 0,
		promptHasTop:   len(message.GetInputLogprobs().GetTopLogprobs()) > 0,
		promptTokens:   int(message.GetPromptTokens()),
		cachedTokens:   int(message.GetCachedTokens()),
	}, cmp.Or(outputErr, inputErr)
}

func decodeComplete(complete *sglangpb.GenerateComplete) (update, error) {
	decoded, err := decodeMessage(complete, complete.GetOutputIds())
	if err != nil {
		return update{}, err
	}
	decoded.ending = &ending{
		totalTokens:     int(complete.GetCompletionTokens()),
		finishReason:    complete.GetFinishReason(),
		matchedStop:     complete.GetMatchedStopStr(),
		reasoningTokens: int(complete.GetReasoningTokens()),
	}
	for _, state := range complete.GetAllHiddenStates() {
		decoded.ending.hiddenStates = append(decoded.ending.hiddenStates, state.GetValues())
	}
	if matched, ok := complete.GetMatchedStop().(*sglangpb.GenerateComplete_MatchedTokenId); ok {
		decoded.ending.matchedTokenID = Ptr(matched.MatchedTokenId)
	}
	if rows := complete.GetOutputLogprobs().GetTokenIdsLogprobs(); len(rows) == 1 && decoded.ending.totalTokens == 0 {
		decoded.ending.nextTokenLogprobs, err = decodeRow(rows, 0)
	}
	return decoded, err
}

func decodeOutputLogprobs(wire *sglangpb.OutputLogProbs) ([]TokenLogprob, error) {
	ids, values := wire.GetTokenIds(), wire.GetTokenLogprobs()
	top, requested := wire.GetTopLogprobs(), wire.GetTokenIdsLogprobs()
	if len(values) != len(ids) || len(top) > 0 && len(top) != len(ids) || len(requested) > 0 && len(requested) < len(ids) {
		return nil, protocolErrorf("output logprobs hold %d ids, %d values, %d top rows and %d requested rows",
			len(ids), len(values), len(top), len(requested))
	}
	if len(ids) == 0 {
		return nil, nil
	}
	// Upstream's complete has every requested row, even where the rest covers only the last step.
	requested = last(requested, len(ids))
	records := make([]TokenLogprob, len(ids))
	for i, id := range ids {
		topRow, topErr := decodeRow(top, i)
		requestedRow, requestedErr := decodeRow(requested, i)
		if err := cmp.Or(topErr, requestedErr); err != nil {
			return nil, err
		}
		records[i] = TokenLogprob{TokenID: id, Logprob: float64(values[i]), Top: bestFirst(topRow), Requested: requestedRow}
	}
	return records, nil
}

func decodeInputLogprobs(wire *sglangpb.InputLogProbs) ([]PromptLogprob, error) {
	ids, values, top := wire.GetTokenIds(), wire.GetTokenLogprobs(), wire.GetTopLogprobs()
	if len(values) != len(ids) || len(top) > 0 && len(top) != len(ids) {
		return nil, protocolErrorf("prompt logprobs hold %d ids, %d values and %d top rows", len(ids), len(values), len(top))
	}
	if len(ids) == 0 {
		return nil, nil
	}
	records := make([]PromptLogprob, len(ids))
	for i, id := range ids {
		row, err := decodeRow(top, i)
		if err != nil {
			return nil, err
		}
		records[i] = PromptLogprob{TokenID: id, Top: bestFirst(row)}
		if value := values[i].Value; value != nil {
			records[i].Logprob = Ptr(float64(*value))
		}
	}
	return records, nil
}

// decodeRow returns nil if there are no rows, or if row i is empty.
func decodeRow(rows []*sglangpb.TopLogProbs, i int) ([]Candidate, error) {
	if len(rows) == 0 {
		return nil, nil
	}
	ids, values := rows[i].GetTokenIds(), rows[i].GetValues()
	if len(values) != len(ids) {
		return nil, protocolErrorf("a row of logprobs holds %d ids and %d values", len(ids), len(values))
	}
	if len(ids) == 0 {
		return nil, nil
	}
	row := make([]Candidate, len(ids))
	for j, id := range ids {
		row[j] = Candidate{TokenID: id, Logprob: float64(values[j])}
	}
	return row, nil
}

func bestFirst(row []Candidate) []Candidate {
	slices.SortStableFunc(row, func(a, b Candidate) int { return cmp.Compare(b.Logprob, a.Logprob) })
	return row
}

// codeOf maps an in-band error's HTTP status as newer servers do before they send a gRPC status.
func codeOf(httpStatus string) codes.Code {
	switch httpStatus {
	case "400":
		return codes.InvalidArgument
	case "404":
		return codes.NotFound
	case "408", "504":
		return codes.DeadlineExceeded
	case "429":
		return codes.ResourceExhausted
	case "503":
		return codes.Unavailable
	}
	return codes.Internal
}

// last returns at most count items from the end.
func last[T any](items []T, count int) []T { return items[max(0, len(items)-count):] }
