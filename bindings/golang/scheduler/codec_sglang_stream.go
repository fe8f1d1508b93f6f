package scheduler

import (
	"cmp"
	"encoding/binary"
	"slices"

	"google.golang.org/grpc/codes"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

func decodeSGLangResponse(response *sglangpb.GenerateResponse) (decoded update, known bool, err error) {
	switch body := response.Response.(type) {
	case *sglangpb.GenerateResponse_Chunk:
		decoded, err = decodeSGLangSample(body.Chunk, body.Chunk.GetTokenIds())
	case *sglangpb.GenerateResponse_Complete:
		decoded, err = decodeSGLangComplete(body.Complete)
	case *sglangpb.GenerateResponse_Error:
		err = classify(ServerError{Code: codeOf(body.Error.GetHttpStatusCode()), Message: body.Error.GetMessage()})
	default:
		return update{}, false, nil
	}
	return decoded, true, err
}

// An sglangSample has the fields that chunks and completes share.
type sglangSample interface {
	GetIndex() uint32
	GetPromptTokens() uint32
	GetCachedTokens() uint32
	GetOutputLogprobs() *sglangpb.OutputLogProbs
	GetInputLogprobs() *sglangpb.InputLogProbs
}

func decodeSGLangSample(message sglangSample, tokenIDs []uint32) (update, error) {
	output, input := message.GetOutputLogprobs(), message.GetInputLogprobs()
	top := output.GetTopLogprobs()
	if len(output.GetTokenIds()) == 0 {
		top = nil // A request for no tokens still gets the row of the token that would come next.
	}
	logprobs, outputErr := zipTokenLogprobs(output.GetTokenIds(), output.GetTokenLogprobs(), top, output.GetTokenIdsLogprobs())
	promptLogprobs, inputErr := zipPromptLogprobs(input.GetTokenIds(), input.GetTokenLogprobs(),
		func(entry *sglangpb.InputTokenLogProb) *float32 { return entry.Value }, input.GetTopLogprobs())
	return update{
		index:          int(message.GetIndex()),
		tokenIDs:       tokenIDs,
		logprobs:       logprobs,
		promptLogprobs: promptLogprobs,
		hasTop:         len(top) > 0,
		promptHasTop:   len(input.GetTopLogprobs()) > 0,
		promptTokens:   int(message.GetPromptTokens()),
		cachedTokens:   int(message.GetCachedTokens()),
	}, cmp.Or(outputErr, inputErr)
}

func decodeSGLangComplete(complete *sglangpb.GenerateComplete) (update, error) {
	decoded, err := decodeSGLangSample(complete, complete.GetOutputIds())
	if err != nil {
		return update{}, err
	}
	end := &finish{
		totalTokens:     int(complete.GetCompletionTokens()),
		reason:          complete.GetFinishReason(),
		matchedStop:     complete.GetMatchedStopStr(),
		reasoningTokens: int(complete.GetReasoningTokens()),
	}
	for _, state := range complete.GetAllHiddenStates() {
		end.hiddenStates = append(end.hiddenStates, state.GetValues())
	}
	if end.routedExperts, err = decodeRoutedExperts(complete.GetRoutedExperts()); err != nil {
		return update{}, err
	}
	if matched, ok := complete.GetMatchedStop().(*sglangpb.GenerateComplete_MatchedTokenId); ok {
		end.matchedTokenID = Ptr(matched.MatchedTokenId)
	}
	if rows := complete.GetOutputLogprobs().GetTokenIdsLogprobs(); len(rows) == 1 && end.totalTokens == 0 {
		end.nextTokenLogprobs, err = decodeRow(rows, 0)
	}
	decoded.finish = end
	return decoded, err
}

func decodeRoutedExperts(experts *sglangpb.RoutedExperts) ([][]int32, error) {
	if experts == nil {
		return nil, nil
	}
	const idBytes = 4
	data, rows := experts.GetIds(), [][]int32{}
	if len(data) == 0 {
		return rows, nil
	}
	ids, width := make([]int32, len(data)/idBytes), uint64(experts.GetLayers())*uint64(experts.GetTopK())
	if width == 0 || len(data)%idBytes != 0 || uint64(len(ids))%width != 0 {
		return nil, protocolErrorf("the routed experts have %d bytes, which make no whole rows", len(data))
	}
	for i := range ids {
		ids[i] = int32(binary.LittleEndian.Uint32(data[i*idBytes:]))
	}
	return slices.AppendSeq(rows, slices.Chunk(ids, int(width))), nil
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
