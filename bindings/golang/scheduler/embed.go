package scheduler

import (
	"cmp"
	"context"
	"math"
	"slices"
)

// An EmbedRequest is one input for an embedding model or a classifier. It needs either InputIDs or
// Pair.
type EmbedRequest struct {
	// InputIDs is the input, special tokens included. A pair of texts is one sequence.
	InputIDs []uint32
	// Segments says for each token which text of a pair it belongs to, as BERT's token type ids do. The
	// default is all 0.
	Segments []int32
	// Pair is a query and a document for a cross-encoder, which the server tokenizes. SGLang's own
	// servers refuse it.
	Pair *[2]string
	// Images is like [Request.Images].
	Images []Image
	// Dimensions cuts the vector to this length and keeps its norm. The default keeps it whole.
	Dimensions int
	// RequestID names the request on the server. The default is a random id.
	RequestID string
}

// Embed returns the input's vector, or a classifier's raw score for each class.
func (c *Client) Embed(ctx context.Context, request EmbedRequest) ([]float32, error) {
	if err := request.validate(); err != nil {
		return nil, err
	}
	l, err := c.link(ctx)
	if err != nil {
		return nil, err
	}
	// Segments that are all 0 say nothing, so a protocol without them loses nothing.
	hasSegments := slices.ContainsFunc(request.Segments, func(segment int32) bool { return segment != 0 })
	used := optionSet{
		"Pair": request.Pair != nil, "Segments": hasSegments,
		"Images": len(request.Images) > 0, "EmbedRequest.Images": len(request.Images) > 0,
	}
	if err := l.allow(used); err != nil {
		return nil, err
	}
	if err := c.requireExtensions(ctx, l, used); err != nil {
		return nil, err
	}
	if err := c.checkModel(ctx, l, func(model *servedModel) error { return model.checkEmbedding(l, &request) }); err != nil {
		return nil, err
	}
	request.RequestID = cmp.Or(request.RequestID, newRequestID())
	vector, err := l.codec.embed(ctx, l, &request)
	if err != nil {
		return nil, err
	}
	if len(vector) == 0 {
		return nil, protocolErrorf("the reply to Embed holds no vector")
	}
	if request.Dimensions > len(vector) {
		return nil, l.unsupported("Dimensions", "the model's vectors are shorter")
	}
	return shorten(vector, request.Dimensions), nil
}

func (r *EmbedRequest) validate() error {
	if (len(r.InputIDs) == 0) == (r.Pair == nil) {
		return invalidf("either InputIDs or Pair must be set")
	}
	if len(r.Segments) > 0 && len(r.Segments) != len(r.InputIDs) {
		return invalidf("Segments has %d entries for %d tokens", len(r.Segments), len(r.InputIDs))
	}
	return cmp.Or(inRange("Dimensions", r.Dimensions, 0, math.MaxInt32), validateImages(r.Images))
}

// shorten cuts vector in place, and scales what is left to the norm of the whole.
func shorten(vector []float32, dimensions int) []float32 {
	if dimensions == 0 {
		return vector
	}
	kept := vector[:dimensions]
	scale := norm(vector) / cmp.Or(norm(kept), 1)
	for i, value := range kept {
		kept[i] = float32(float64(value) * scale)
	}
	return kept
}

func norm(vector []float32) float64 {
	var sum float64
	for _, value := range vector {
		sum += float64(value) * float64(value)
	}
	return math.Sqrt(sum)
}
