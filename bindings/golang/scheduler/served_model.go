package scheduler

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"reflect"
	"slices"

	"google.golang.org/grpc/codes"

	"example.com/sglang-scheduler/bindings/golang/internal/modelconfig"
)

// SGLang's longest prompt is this much shorter than its context.
const outputRoom = 7

// A servedModel checks inputs against what is known of a server's model. A zero value is not known,
// and is not checked. It never changes, so goroutines share it.
type servedModel struct {
	vocabSize int
	info      ModelInfo
	// inDoubt follows a failure that may pass, so that the next input asks the server again.
	inDoubt bool
}

// checkModel runs check on the server's model, which one caller at a time learns. It asks again
// before it refuses, because the server may have been replaced since it was last asked.
func (c *Client) checkModel(ctx context.Context, l *link, check func(*servedModel) error) error {
	if !l.ClientChecksIDs {
		return check(&servedModel{vocabSize: c.vocabSize})
	}
	stale := c.model.Load()
	if stale != nil && !stale.inDoubt && check(stale) == nil {
		return nil
	}
	select {
	case c.learning <- struct{}{}:
		defer func() { <-c.learning }()
	case <-ctx.Done():
		return contextError(ctx)
	}
	if c.model.Load() == stale {
		model, err := c.learnModel(ctx, l, stale)
		if err != nil {
			return err
		}
		c.model.Store(model)
	}
	return check(c.model.Load())
}

// learnModel does not seek config.json again while the server describes the same model.
func (c *Client) learnModel(ctx context.Context, l *link, known *servedModel) (*servedModel, error) {
	info, err := l.modelInfo(ctx)
	switch {
	case notReached(err):
		return nil, err
	case err != nil && !isMissing(err):
		known = cmp.Or(known, &servedModel{vocabSize: c.vocabSize})
		return &servedModel{vocabSize: known.vocabSize, info: known.info, inDoubt: true}, nil
	case c.vocabSize > 0:
		return &servedModel{vocabSize: c.vocabSize, info: info}, nil
	case info.VocabSize > 0 || info.ModelPath == "":
		return &servedModel{vocabSize: max(info.VocabSize, 0), info: info}, nil
	case known != nil && reflect.DeepEqual(known.info, info):
		return &servedModel{vocabSize: known.vocabSize, info: info}, nil
	}
	size := modelconfig.VocabSizeOnThisMachine(info.ModelPath, info.ModelType)
	// The archive holds the tokenizer's folder, which may be that of another model.
	if size == 0 && (info.TokenizerPath == "" || info.TokenizerPath == info.ModelPath) {
		archive, err := l.codec.tokenizerArchive(ctx, l)
		if notReached(err) {
			return nil, err
		}
		size = modelconfig.VocabSizeInArchive(archive, info.ModelType)
	}
	return &servedModel{vocabSize: size, info: info}, nil
}

func (m *servedModel) checkGeneration(l *link, r *Request) error {
	if err := m.checkTask(l, "Generate", true); err != nil || m.vocabSize == 0 {
		return err
	}
	// A model's placeholder for an image may lie beyond its vocabulary.
	if len(r.Images) == 0 && r.Extra.GetMmInputs() == nil {
		if err := m.checkIDs("InputIDs", r.InputIDs); err != nil {
			return err
		}
	}
	if r.TopLogprobs > m.vocabSize {
		return m.outside("TopLogprobs is", r.TopLogprobs)
	}
	return cmp.Or(
		m.checkIDs("LogitBias", slices.Collect(maps.Keys(r.LogitBias))),
		m.checkIDs("StopTokenIDs", r.StopTokenIDs),
		m.checkIDs("TokenIDsLogprob", r.TokenIDsLogprob),
	)
}

func (m *servedModel) checkEmbedding(l *link, r *EmbedRequest) error {
	if err := cmp.Or(m.checkTask(l, "Embed", false), m.checkIDs("InputIDs", r.InputIDs)); err != nil {
		return err
	}
	if length, limit := len(r.InputIDs), m.info.MaxReqInputLen+outputRoom; l.Unguarded && m.info.MaxReqInputLen > 0 && length > limit {
		message := fmt.Sprintf("the input has %d tokens, but the limit is %d", length, limit)
		return &ContextLengthError{ServerError{Code: codes.InvalidArgument, Message: message}, length, limit}
	}
	return nil
}

func (m *servedModel) checkTask(l *link, method string, generates bool) error {
	switch isUnchecked := l.Unguarded || l.PartlyGuarded && generates; {
	case !isUnchecked || m.info.ModelPath == "" || m.info.IsGeneration == generates:
		return nil
	case generates && m.info.MaxReqInputLen == 0:
		return nil // Every engine tells that length. A mock may leave is_generation unset too.
	case generates:
		return l.unsupported(method, m.info.ModelPath+" is an embedding model")
	}
	return l.unsupported(method, m.info.ModelPath+" is a generating model")
}

func (m *servedModel) checkIDs(field string, ids []uint32) error {
	if m.vocabSize > 0 && len(ids) > 0 && int64(slices.Max(ids)) >= int64(m.vocabSize) {
		return m.outside(field+" has the token id", slices.Max(ids))
	}
	return nil
}

func (m *servedModel) outside(fault string, value any) error {
	message := fmt.Sprintf("%s %d, but the model's vocabulary has %d tokens", fault, value, m.vocabSize)
	return outsideVocabulary{&ServerError{Code: codes.InvalidArgument, Message: message}}
}

// An outsideVocabulary is both a [ServerError] and [ErrInvalidRequest], so a caller need not know
// whether we or the server check ids.
type outsideVocabulary struct{ *ServerError }

func (e outsideVocabulary) Unwrap() []error { return []error{e.ServerError, ErrInvalidRequest} }
