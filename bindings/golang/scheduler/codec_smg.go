package scheduler

import (
	"context"
	"crypto/sha256"
	"fmt"
	"iter"
	"time"

	"google.golang.org/grpc/codes"

	commonpb "example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/optional"
)

// smgCodec makes the calls whose messages are in smg's common.proto, which the schemas of SGLang and
// vLLM both import. Each stub package has a copy of that file, and any copy serves.
type smgCodec struct{ bareCodec }

func (smgCodec) flushCache(ctx context.Context, l *link, wait time.Duration) (bool, error) {
	reply, err := unary[commonpb.FlushCacheResponse](ctx, l, "FlushCache", &commonpb.FlushCacheRequest{TimeoutS: float32(wait.Seconds())})
	return reply.GetSuccess(), err
}

func (smgCodec) startProfile(ctx context.Context, l *link, options ProfileOptions) (string, error) {
	reply, err := succeeded(unary[commonpb.ProfileResponse](ctx, l, "StartProfile", &commonpb.StartProfileRequest{
		OutputDir:      optional.UnlessZero(options.OutputDir),
		StartStep:      optional.UnlessZero(int32(options.StartStep)),
		NumSteps:       optional.UnlessZero(int32(options.NumSteps)),
		Activities:     options.Activities,
		WithStack:      options.WithStack,
		RecordShapes:   options.RecordShapes,
		ProfileByStage: options.ByStage,
	}))
	return reply.GetMessage(), err
}

func (smgCodec) stopProfile(ctx context.Context, l *link) (string, error) {
	reply, err := succeeded(unary[commonpb.ProfileResponse](ctx, l, "StopProfile", &commonpb.StopProfileRequest{}))
	return reply.GetMessage(), err
}

// An outcome is a reply that may hold a refusal.
type outcome interface {
	GetSuccess() bool
	GetMessage() string
}

// succeeded turns a refusal inside a reply into an error, so that it cannot be overlooked.
func succeeded[R outcome](reply R, err error) (R, error) {
	if err == nil && !reply.GetSuccess() {
		var none R
		return none, &ServerError{Code: codes.FailedPrecondition, Message: reply.GetMessage()}
	}
	return reply, err
}

func (smgCodec) tokenizerArchive(ctx context.Context, l *link) ([]byte, error) {
	var archive []byte
	var digest string
	for piece, err := range serverStream[commonpb.GetTokenizerChunk](ctx, l, "GetTokenizer", &commonpb.GetTokenizerRequest{}) {
		if err != nil {
			return nil, err
		}
		if len(archive)+len(piece.Data) > maxMessageBytes {
			return nil, protocolErrorf("the archive from GetTokenizer is over %d bytes", maxMessageBytes)
		}
		archive, digest = append(archive, piece.Data...), piece.Sha256
	}
	if digest != "" && digest != fmt.Sprintf("%x", sha256.Sum256(archive)) {
		return nil, protocolErrorf("the archive from GetTokenizer does not match its SHA-256")
	}
	return archive, nil
}

func (smgCodec) kvEvents(ctx context.Context, l *link, after uint64) iter.Seq2[KVBatch, error] {
	return decodedStream(ctx, l, "SubscribeKvEvents", &commonpb.SubscribeKvEventsRequest{StartSequenceNumber: after}, decodeKVBatch)
}

// decodeKVBatch reports false for a batch that only reports load, as it repeats the previous number.
func decodeKVBatch(wire *commonpb.KvEventBatch) (KVBatch, bool, error) {
	batch := KVBatch{
		Sequence: wire.SequenceNumber, Rank: int(wire.GetDpRank()), Time: unixTime(wire.Timestamp),
		IsSnapshot: wire.Snapshot != nil,
	}
	for _, event := range wire.Events {
		if stored := event.GetStored(); stored != nil {
			parent := stored.ParentBlockHash
			for _, block := range stored.Blocks {
				batch.Events = append(batch.Events, BlockStored{
					Hash: block.BlockHash, ParentHash: parent, TokenIDs: block.TokenIds,
					LoRAName: stored.GetLoraName(), CacheSalt: stored.GetCacheSalt(),
				})
				parent = Ptr(block.BlockHash)
			}
		}
		for _, hash := range event.GetRemoved().GetBlockHashes() {
			batch.Events = append(batch.Events, BlockRemoved{Hash: hash})
		}
		if event.GetCleared() != nil {
			batch.Events = append(batch.Events, CacheCleared{})
		}
	}
	return batch, !wire.GetLoad().GetLoadOnly(), nil
}
