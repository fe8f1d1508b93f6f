package text

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// A Classification is a classifier's verdict on one text.
type Classification struct {
	// Label is the likeliest label. A class that the model does not name is "LABEL_" and its index.
	Label string
	// Probabilities holds the softmax of Scores by label, or the sigmoid if there is only one score.
	Probabilities map[string]float64
	// Scores holds the model's raw score for each class.
	Scores []float32
}

// A Ranked is a document that [Client.Rerank] has scored.
type Ranked struct {
	// Index is the document's place in the list that was given.
	Index int
	// Document is its text.
	Document string
	// Score is the model's raw score. Higher is more relevant.
	Score float32
}

// Classify returns a classifier's verdict on each text, in order. It encodes and sends them as
// [Client.Embed] does. A model without labels gives a [scheduler.UnsupportedError], and a score of NaN
// a [scheduler.ProtocolError].
func (c *Client) Classify(ctx context.Context, texts []string) ([]Classification, error) {
	info, err := c.classifier(ctx, "Classify")
	if err != nil {
		return nil, err
	}
	if info.NumLabels == 0 {
		return nil, unsupported(c.server, "Classify", "that needs a classifier, and it reports no labels for "+info.ModelPath)
	}
	scores, err := c.Embed(ctx, texts)
	if err != nil {
		return nil, err
	}
	verdicts := make([]Classification, len(texts))
	for i, row := range scores.Vectors {
		if err := checkScores(row); err != nil {
			return nil, fmt.Errorf("text: input %d: %w", i, err)
		}
		verdicts[i] = classification(row, info.Labels)
	}
	return verdicts, nil
}

// checkScores refuses what has no order and no softmax, as when a model overflows in half precision.
func checkScores(scores []float32) error {
	if len(scores) == 0 {
		return &scheduler.ProtocolError{Message: "the model gave no score"}
	}
	if best := float64(slices.Max(scores)); math.IsNaN(best) || math.IsInf(best, 0) {
		return &scheduler.ProtocolError{Message: fmt.Sprint("the model gave a score of ", best)}
	}
	return nil
}

func classification(scores []float32, labels map[int]string) Classification {
	logits := scores
	if len(scores) == 1 {
		logits = []float32{scores[0], 0} // The softmax of these two is the sigmoid.
	}
	best, total := float64(slices.Max(logits)), 0.0
	for _, logit := range logits {
		total += math.Exp(float64(logit) - best)
	}
	verdict := Classification{Probabilities: map[string]float64{}, Scores: scores}
	likeliest := slices.Index(scores, slices.Max(scores))
	for class, score := range scores {
		label, isNamed := labels[class]
		if !isNamed {
			label = fmt.Sprint("LABEL_", class)
		}
		verdict.Probabilities[label] = math.Exp(float64(score)-best) / total
		if class == likeliest {
			verdict.Label = label
		}
	}
	return verdict
}

// Rerank returns all the documents by a cross-encoder's score for query, best first. Ties keep their
// order. The pairs are sent as the inputs of [Client.Embed] are. A model that does not give exactly
// one score gives a [scheduler.UnsupportedError].
func (c *Client) Rerank(ctx context.Context, query string, documents []string) ([]Ranked, error) {
	info, err := c.classifier(ctx, "Rerank")
	if err != nil {
		return nil, err
	}
	notOneScore := func(count int) error {
		return unsupported(c.server, "Rerank", fmt.Sprintf("that needs one score, but the model gives %d", count))
	}
	if info.NumLabels > 1 {
		return nil, notOneScore(info.NumLabels)
	}
	ranked, err := batch(ctx, "document", len(documents), func(ctx context.Context, i int) (Ranked, error) {
		ids, segments, err := c.tokenizer.EncodeInputPair(query, documents[i])
		if err != nil {
			return Ranked{}, encodingError(err)
		}
		request := scheduler.EmbedRequest{InputIDs: ids}
		if info.ModelType != "distilbert" { // It has BERT's tokenizer, but no segments.
			for _, segment := range segments {
				request.Segments = append(request.Segments, int32(segment))
			}
		}
		scores, err := c.tokens.Embed(ctx, request)
		if err == nil {
			err = checkScores(scores)
		}
		if err != nil {
			return Ranked{}, err
		}
		if len(scores) != 1 { // Some servers report no labels, so only the answer shows this.
			return Ranked{}, notOneScore(len(scores))
		}
		return Ranked{Index: i, Document: documents[i], Score: scores[0]}, nil
	})
	slices.SortStableFunc(ranked, func(a, b Ranked) int { return cmp.Compare(b.Score, a.Score) })
	return ranked, err
}

// classifier describes the model, or refuses method if the model generates.
func (c *Client) classifier(ctx context.Context, method string) (scheduler.ModelInfo, error) {
	info, err := c.tokens.ModelInfo(ctx)
	if err != nil {
		return info, err
	}
	if info.IsGeneration {
		return info, unsupported(c.server, method, "that needs a classifier, and "+info.ModelPath+" generates")
	}
	return info, c.needTokenizer(method)
}
