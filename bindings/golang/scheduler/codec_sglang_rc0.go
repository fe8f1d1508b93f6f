package scheduler

import (
	"context"
	"iter"
	"slices"

	rc0pb "example.com/sglang-scheduler/bindings/golang/gen/sglang_0_5_3rc0"
)

// rc0Codec speaks sglang 0.5.3rc0. Its Generate has a numbering of SamplingParams and replies of its
// own, and its other calls are those of the next revision.
type rc0Codec struct{ sglangCodec }

func (rc0Codec) encodeGenerate(_ *link, g *generation) (generateCall, error) {
	message, err := sglangRequest(g)
	if err != nil {
		return nil, err
	}
	message.Stream = false // Here that number is dp_balance_id.
	s := message.SamplingParams
	err = renumber(s, &rc0pb.SamplingParams{N: int32(s.N), MinNewTokens: int32(s.MinNewTokens), IgnoreEos: s.IgnoreEos})
	return func(ctx context.Context, l *link) iter.Seq2[update, error] {
		return decodedStream(ctx, l, "Generate", message, (&rc0Reader{request: &g.Request}).decode)
	}, err
}

// An rc0Reader counts the tokens of one call's lone sample, since the server gives no total. It
// belongs to the goroutine that reads the stream.
type rc0Reader struct {
	request *Request
	count   int
}

func (r *rc0Reader) decode(response *rc0pb.GenerateResponse) (update, bool, error) {
	var ids []int32
	switch body := response.Response.(type) {
	case *rc0pb.GenerateResponse_Chunk:
		// A chunk counts the tokens of its step, but holds only the last of them.
		id, count := body.Chunk.GetTokenId(), body.Chunk.GetCompletionTokens()
		if count > 1 {
			return update{}, true, protocolErrorf("the server sent 1 of a step's %d tokens", count)
		}
		if id != 0 || count != 0 {
			ids = []int32{id}
		}
	case *rc0pb.GenerateResponse_Complete:
		ids = body.Complete.GetOutputIds()
	case *rc0pb.GenerateResponse_Error:
		return update{}, true, classify(ServerError{Code: codeOf(body.Error.GetHttpStatusCode()), Message: body.Error.GetMessage()})
	default:
		return update{}, false, nil
	}
	decoded := update{promptTokens: len(r.request.InputIDs)} // The server leaves its own count 0.
	for _, id := range ids {
		if id < 0 {
			return update{}, true, protocolErrorf("the server sent the token id %d", id)
		}
		decoded.tokenIDs = append(decoded.tokenIDs, uint32(id))
	}
	r.count += len(ids)
	if complete := response.GetComplete(); complete != nil {
		decoded.finish = r.finish(complete.FinishReason, decoded.tokenIDs)
	}
	return decoded, true, nil
}

// finish makes up for a server that says STOP at the token limit too, and never what matched.
func (r *rc0Reader) finish(reason rc0pb.GenerateComplete_FinishReason, ids []uint32) *finish {
	end := &finish{totalTokens: r.count, reason: "stop"}
	switch {
	case reason == rc0pb.GenerateComplete_ABORT:
		end.reason = aborted
	case reason == rc0pb.GenerateComplete_LENGTH || r.count >= r.request.maxNewTokens():
		end.reason = "length"
	case len(ids) > 0 && !r.request.IgnoreEOS && slices.Contains(r.request.StopTokenIDs, ids[len(ids)-1]):
		end.matchedTokenID = Ptr(ids[len(ids)-1])
	}
	return end
}
