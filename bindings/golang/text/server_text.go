package text

import (
	"context"
	"errors"
	"fmt"

	"example.com/sglang-scheduler/bindings/golang/internal/modelconfig"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

// findTokenizer fetches the worker's tokenizer. A worker that takes text sends none, so there it loads
// the one that the worker names, or else leaves c without.
func (c *Client) findTokenizer(ctx context.Context) (err error) {
	// In a pool, another worker than the one that was asked first may send a tokenizer, or take text.
	if isPool := c.Scheduler() == nil; isPool || !c.server.TakesText {
		archive, err := c.tokens.TokenizerArchive(ctx)
		if err == nil {
			c.tokenizer, err = tokenizer.LoadArchive(archive)
			return err
		}
		if !isPool || !errors.Is(err, errors.ErrUnsupported) {
			return fmt.Errorf("cannot fetch the worker's tokenizer: %w", err)
		}
	}
	info, err := c.tokens.ModelInfo(ctx)
	if err != nil && !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	err = fmt.Errorf("the worker's tokenizer, %q, is not on this machine", info.TokenizerPath)
	if info.TokenizerPath == "" {
		err = errors.New("the worker neither sends a tokenizer nor names one")
	}
	if folder, found := modelconfig.Folder(info.TokenizerPath); found {
		c.tokenizer, err = tokenizer.Load(folder)
	}
	if !c.server.TakesText || c.keepSpecials || c.server.Args["skip_tokenizer_init"] == true {
		return err
	}
	return nil
}

// runOnServer leaves tokenizing, decoding and stop strings to the worker.
func (c *Client) runOnServer(ctx context.Context, prompt string, request scheduler.Request, emit func(Event) bool) error {
	switch {
	case len(request.InputIDs) > 0:
		return unsupported(c.server, "InputIDs", "it sends no tokenizer to decode them with; WithTokenizer supplies a local one")
	case len(c.markers) > 0:
		return unsupported(c.server, "Keeping", "it sends no tokenizer to find them with; WithTokenizer supplies a local one")
	case prompt == "":
		return fmt.Errorf("%w: the prompt is empty", scheduler.ErrInvalidRequest)
	}
	request.Text = prompt
	for tokens, err := range c.tokens.Stream(ctx, request) {
		if err != nil {
			return err
		}
		event := Event{Index: tokens.Index, Text: tokens.Text, TokenIDs: tokens.TokenIDs, Logprobs: tokens.Logprobs, Usage: tokens.Usage}
		if end := tokens.Completion; end != nil {
			event.Completion = &Completion{Completion: *end, Text: end.Text}
		}
		if whole := tokens.Result; whole != nil {
			event.Result = &Result{
				RequestID: whole.RequestID, PromptLogprobs: whole.PromptLogprobs, Usage: whole.Usage, WeightVersions: whole.WeightVersions,
			}
			for _, sample := range whole.Completions {
				event.Result.Completions = append(event.Result.Completions, Completion{Completion: sample, Text: sample.Text})
			}
		}
		if !emit(event) {
			break
		}
	}
	return nil
}
