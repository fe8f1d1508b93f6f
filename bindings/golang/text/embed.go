package text

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// A batch keeps this many of its inputs on the worker at a time.
const batchConcurrency = 32

// Embeddings holds the vectors of a batch of inputs.
type Embeddings struct {
	// Vectors holds one vector per input, in the inputs' order.
	Vectors [][]float32
	// PromptTokens counts the tokens sent for all inputs, special tokens included.
	PromptTokens int
}

// An EmbedOption configures one call of [Client.Embed] or [Client.EmbedIDs].
type EmbedOption func(*embedSettings)

type embedSettings struct{ dimensions int }

// WithDimensions cuts each vector to this length and keeps its norm. Zero keeps it whole.
func WithDimensions(count int) EmbedOption { return func(s *embedSettings) { s.dimensions = count } }

// Embed returns the vector of each text. A text gets the model's default prompt and special tokens,
// and the client does not cut it. Each text is a request, and 32 run at a time. The first failure
// cancels the rest, and its error names the input.
func (c *Client) Embed(ctx context.Context, texts []string, options ...EmbedOption) (*Embeddings, error) {
	if err := c.needTokenizer("Embed"); err != nil {
		return nil, err
	}
	return c.embed(ctx, len(texts), func(i int) ([]uint32, error) { return c.tokenizer.EncodeInput(texts[i]) }, options)
}

// EmbedIDs is [Client.Embed] for inputs that are token ids already. It adds nothing to them.
func (c *Client) EmbedIDs(ctx context.Context, inputs [][]uint32, options ...EmbedOption) (*Embeddings, error) {
	return c.embed(ctx, len(inputs), func(i int) ([]uint32, error) { return inputs[i], nil }, options)
}

func (c *Client) embed(ctx context.Context, count int, encode func(int) ([]uint32, error), options []EmbedOption) (*Embeddings, error) {
	var settings embedSettings
	for _, option := range options {
		option(&settings)
	}
	var tokens atomic.Int64
	vectors, err := batch(ctx, "input", count, func(ctx context.Context, i int) ([]float32, error) {
		ids, err := encode(i)
		if err != nil {
			return nil, encodingError(err)
		}
		if len(ids) == 0 {
			return nil, fmt.Errorf("%w: it has no tokens", scheduler.ErrInvalidRequest)
		}
		tokens.Add(int64(len(ids)))
		return c.tokens.Embed(ctx, scheduler.EmbedRequest{InputIDs: ids, Dimensions: settings.dimensions})
	})
	if err != nil {
		return nil, err
	}
	return &Embeddings{Vectors: vectors, PromptTokens: int(tokens.Load())}, nil
}

func (c *Client) needTokenizer(method string) error {
	if c.tokenizer == nil {
		return unsupported(c.server, method, "it sends no tokenizer; WithTokenizer supplies a local one")
	}
	return nil
}

// encodingError blames the request, unless the model's files ask for what the tokenizer cannot do.
func encodingError(err error) error {
	if errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return fmt.Errorf("%w: %w", scheduler.ErrInvalidRequest, err)
}

// batch returns what one gives for each index below count. The first failure cancels the rest, and
// its error calls the item noun.
func batch[T any](ctx context.Context, noun string, count int, one func(context.Context, int) (T, error)) ([]T, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	results := make([]T, count)
	var taken atomic.Int64
	var failure error
	var fail sync.Once
	var workers sync.WaitGroup
	for range min(batchConcurrency, count) {
		workers.Go(func() {
			for i := int(taken.Add(1)) - 1; i < count; i = int(taken.Add(1)) - 1 {
				var err error
				if results[i], err = one(ctx, i); err != nil {
					fail.Do(func() { failure = fmt.Errorf("text: %s %d: %w", noun, i, err) })
					cancel()
					return
				}
			}
		})
	}
	workers.Wait()
	if failure != nil {
		return nil, failure
	}
	return results, nil
}
