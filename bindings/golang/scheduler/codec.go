package scheduler

import (
	"context"
	"iter"
	"time"
)

// A codec translates between this package's plain values and one protocol's messages, and makes the
// calls that carry them. No generated message passes through it, except [Request.Extra].
//
// A codec has no state, so all clients share it. Requests reach it valid and adapted to the dialect,
// and it reports what the server said: making the engines agree is the job of adapt.go and demux.go.
type codec interface {
	// encodeGenerate sends nothing, so that a request which cannot be encoded fails before any call.
	// Where a call has only one sample, copies.go asks for each in turn.
	encodeGenerate(l *link, g *generation) (generateCall, error)
	// embed returns the whole vector, whatever Dimensions says.
	embed(ctx context.Context, l *link, request *EmbedRequest) ([]float32, error)
	abort(ctx context.Context, l *link, requestID string) (bool, error)

	health(ctx context.Context, l *link) (Health, error)
	modelInfo(ctx context.Context, l *link) (ModelInfo, error)
	serverInfo(ctx context.Context, l *link) (ServerInfo, error)
	// traits reads them from info, and asks the server for any that info lacks.
	traits(ctx context.Context, l *link, info ServerInfo) (*traits, error)
	loads(ctx context.Context, l *link, include []string) ([]Load, error)
	kvEvents(ctx context.Context, l *link, after uint64) iter.Seq2[KVBatch, error]
	tokenizerArchive(ctx context.Context, l *link) ([]byte, error)

	flushCache(ctx context.Context, l *link, wait time.Duration) (bool, error)
	startProfile(ctx context.Context, l *link, options ProfileOptions) (string, error)
	stopProfile(ctx context.Context, l *link) (string, error)
	loadLoRA(ctx context.Context, l *link, adapter LoRA) error
	unloadLoRA(ctx context.Context, l *link, id string) error
	listLoRAs(ctx context.Context, l *link) ([]LoRA, error)
}

// A generation is what one Generate call asks for.
type generation struct {
	Request
	streamed bool
}

// knowsPromptIDs reports whether InputIDs is the prompt as the model sees it. The server tokenizes
// text, and turns each image into many tokens.
func (g *generation) knowsPromptIDs() bool { return g.Text == "" && len(g.Images) == 0 }

// A generateCall sends an encoded request and yields the replies. An error is the last thing
// yielded, and leaving the loop cancels the call.
type generateCall func(ctx context.Context, l *link) iter.Seq2[update, error]

// An update is what one message says about one sample.
type update struct {
	index    int
	tokenIDs []uint32
	// text is what the sample's text gained, if the prompt was text. It never repeats earlier text.
	text string
	// logprobs covers the last tokens of tokenIDs, and perhaps not all of them.
	logprobs       []TokenLogprob
	promptLogprobs []PromptLogprob
	// hasTop and promptHasTop say whether rows of top logprobs came, since a row may be empty.
	hasTop, promptHasTop bool
	promptTokens         int
	cachedTokens         int
	// finish is nil unless this is the sample's last message.
	finish *finish
}

// A finish holds what only a sample's last message says.
type finish struct {
	// totalTokens is the server's count of the sample's tokens. A last message may repeat tokens, and
	// only as many of them are new as this count exceeds those seen so far.
	totalTokens       int
	reason            string
	matchedTokenID    *uint32
	matchedStop       string
	nextTokenLogprobs []Candidate
	reasoningTokens   int
	hiddenStates      [][]float32
	// routedExperts is nil if the server sent none, and empty if no position has any.
	routedExperts  [][]int32
	weightVersions []string
}

// generateWith returns the call for a protocol that answers request with a stream of R. The decode
// function reports false for a kind of message that it does not know, which is then skipped.
func generateWith[R any](method string, request any, decode func(*R) (update, bool, error)) generateCall {
	return func(ctx context.Context, l *link) iter.Seq2[update, error] {
		return decodedStream(ctx, l, method, request, decode)
	}
}

// decodedStream is serverStream with each reply decoded, or skipped if decode reports false.
func decodedStream[R, V any](
	ctx context.Context, l *link, method string, request any, decode func(*R) (V, bool, error),
) iter.Seq2[V, error] {
	return func(yield func(V, error) bool) {
		for reply, err := range serverStream[R](ctx, l, method, request) {
			var value V
			var wanted bool
			if err == nil {
				value, wanted, err = decode(reply)
			}
			if err != nil {
				yield(value, err)
				return
			}
			if wanted && !yield(value, nil) {
				return
			}
		}
	}
}
