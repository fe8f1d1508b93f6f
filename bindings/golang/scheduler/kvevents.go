package scheduler

import (
	"context"
	"iter"
	"time"
)

// A KVBatch holds changes to one rank's prefix cache, to be applied in order.
type KVBatch struct {
	// Sequence rises by 1 per batch of a rank. A gap means lost events.
	Sequence uint64
	// Rank is the data-parallel rank whose cache changed.
	Rank int
	// Time is when the server made the batch, by its own clock.
	Time time.Time
	// Events holds the changes, oldest first.
	Events []KVEvent
	// IsSnapshot marks a batch that stands in for history that the server no longer has.
	IsSnapshot bool
}

// A KVEvent is a [BlockStored], a [BlockRemoved] or a [CacheCleared].
type KVEvent interface{ isKVEvent() }

// BlockStored says that a block, which is a run of tokens, entered the worker's prefix cache.
type BlockStored struct {
	// Hash names the block in later events.
	Hash int64
	// ParentHash is the Hash of the block before this one. It is nil at the start of a sequence.
	ParentHash *int64
	// TokenIDs holds the block's own tokens, without its parent's.
	TokenIDs []uint32
	// LoRAName and CacheSalt are those of the request that stored the block, if it had any. Only a request
	// with the same ones can reuse it.
	LoRAName, CacheSalt string
}

// BlockRemoved says that a block was evicted.
type BlockRemoved struct {
	// Hash is the [BlockStored.Hash] of the evicted block.
	Hash int64
}

// CacheCleared says that every block is gone.
type CacheCleared struct{}

func (BlockStored) isKVEvent()  {}
func (BlockRemoved) isKVEvent() {}
func (CacheCleared) isKVEvent() {}

// KVEvents follows the prefix cache until the loop is left or ctx ends. To resume, pass the last
// Sequence that was applied; 0 starts afresh. After OUT_OF_RANGE or DATA_LOSS, forget every block
// and start from 0. Only the protocol [SGLang] can resume. An error is the last thing yielded.
func (c *Client) KVEvents(ctx context.Context, after uint64) iter.Seq2[KVBatch, error] {
	return func(yield func(KVBatch, error) bool) {
		l, err := c.link(ctx)
		if err == nil {
			err = l.allow(optionSet{"after": after != 0})
		}
		if err != nil {
			yield(KVBatch{}, err)
			return
		}
		l.codec.kvEvents(ctx, l, after)(yield)
	}
}
