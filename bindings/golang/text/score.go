package text

import (
	"context"
	"fmt"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// Score returns how likely the model finds continuation after prompt, and generates nothing. The two
// are tokenized as one text. If one token covers the end of prompt and the start of continuation, it
// is scored. If no token would precede the first scored one, BOS or else EOS does.
//
// The request holds options as for [scheduler.Client.Score], such as LoRAID, and no prompt.
func (c *Client) Score(ctx context.Context, prompt, continuation string, request scheduler.Request) (scheduler.Score, error) {
	if len(request.InputIDs) > 0 || request.Text != "" {
		return scheduler.Score{}, fmt.Errorf("%w: InputIDs or Text is set, but Score takes the prompt as an argument", scheduler.ErrInvalidRequest)
	}
	if err := c.needTokenizer("Score"); err != nil {
		return scheduler.Score{}, err
	}
	before, err := c.encodePrompt(prompt)
	if err != nil {
		return scheduler.Score{}, encodingError(err)
	}
	ids, err := c.encodePrompt(prompt + continuation)
	if err != nil {
		return scheduler.Score{}, encodingError(err)
	}
	start := 0
	for start < min(len(before), len(ids)) && before[start] == ids[start] {
		start++
	}
	if request.InputIDs = ids[:start]; start == 0 {
		request.InputIDs = c.opening()
	}
	return c.tokens.Score(ctx, request, ids[start:])
}

// opening returns the token that can stand before a whole text, or nothing if there is none.
func (c *Client) opening() []uint32 {
	named := c.tokenizer.NamedTokens()
	for _, role := range []string{"bos_token", "eos_token"} {
		if id, ok := c.tokenizer.TokenID(named[role]); ok && named[role] != "" {
			return []uint32{id}
		}
	}
	return nil
}
