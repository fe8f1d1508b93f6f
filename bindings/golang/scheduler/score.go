package scheduler

import (
	"context"
	"slices"

	"google.golang.org/grpc/codes"
)

// A Score says how likely a continuation is after its context.
type Score struct {
	// Logprob is the sum over Tokens.
	Logprob float64
	// Tokens holds one entry per token of the continuation.
	Tokens []TokenLogprob
	// IsGreedy reports whether each token was the likeliest at its position.
	IsGreedy bool
}

// Score rates continuation after prompt.InputIDs, and generates nothing. The fields of prompt that
// pick the model or the cache, such as LoRAID and CacheSalt, apply; sampling fields have no effect.
func (c *Client) Score(ctx context.Context, prompt Request, continuation []uint32) (Score, error) {
	switch {
	case len(prompt.InputIDs) == 0:
		return Score{}, invalidf("InputIDs is empty, so nothing predicts the first token")
	case len(continuation) == 0:
		return Score{}, invalidf("continuation is empty")
	case len(prompt.Images) > 0:
		return Score{}, invalidf("Images cannot be scored, since they move the continuation's position")
	}
	prompt.PromptLogprobsFrom = len(prompt.InputIDs)
	prompt.InputIDs = slices.Concat(prompt.InputIDs, continuation)
	prompt.N, prompt.MinNewTokens, prompt.MaxNewTokens = 1, 0, Ptr(0)
	prompt.TopLogprobs = max(prompt.TopLogprobs, 1)
	result, err := c.Generate(ctx, prompt)
	if err != nil {
		return Score{}, err
	}
	if len(result.PromptLogprobs) == 0 {
		return Score{}, &ServerError{Code: codes.Aborted, Message: "the server ended the request without scoring it"}
	}
	score := Score{IsGreedy: true}
	for i, token := range result.PromptLogprobs {
		if token.Logprob == nil || len(token.Top) == 0 {
			return Score{}, protocolErrorf("the server did not score token %d of the continuation", i)
		}
		score.Logprob += *token.Logprob
		score.Tokens = append(score.Tokens, TokenLogprob{TokenID: token.TokenID, Logprob: *token.Logprob, Top: token.Top})
		// Values are compared rather than ids, so that a tie counts as greedy.
		score.IsGreedy = score.IsGreedy && *token.Logprob >= token.Top[0].Logprob
	}
	return score, nil
}
