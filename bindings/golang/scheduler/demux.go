package scheduler

import (
	"fmt"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
)

const aborted = "abort"

// A demux follows the samples that are interleaved on one Generate stream, and builds the result. It
// does no I/O, and belongs to the goroutine that reads the stream. It passes each token on once, and
// lets each sample finish once.
type demux struct {
	link     *link
	request  *generation
	result   Result
	finished []bool
	// texts is nil unless the prompt is text.
	texts []strings.Builder
	// open counts the samples that have not finished.
	open int
	// heard is true once any update has arrived.
	heard bool
}

func newDemux(l *link, request *generation) *demux {
	n := request.samples()
	completions := make([]Completion, n)
	for index := range completions {
		completions[index].Index = index
	}
	var texts []strings.Builder
	if request.Text != "" {
		texts = make([]strings.Builder, n)
	}
	return &demux{
		texts:    texts,
		link:     l,
		request:  request,
		result:   Result{RequestID: request.RequestID, Completions: completions},
		finished: make([]bool, n),
		open:     n,
	}
}

// feed takes the stream's next message, and reports false if it held nothing to pass on.
func (d *demux) feed(u update) (Event, bool, error) {
	d.heard = true
	index, err := d.indexOf(u)
	if err != nil {
		return Event{}, false, err
	}
	sample := &d.result.Completions[index]
	tokenIDs, err := unseenTokens(u, len(sample.TokenIDs))
	if err != nil {
		return Event{}, false, err
	}
	logprobs, err := d.logprobsOf(tokenIDs, u)
	if err != nil {
		return Event{}, false, err
	}
	if err := d.notePromptLogprobs(u); err != nil {
		return Event{}, false, err
	}
	sample.TokenIDs = append(sample.TokenIDs, tokenIDs...)
	sample.Logprobs = appendDoubling(sample.Logprobs, logprobs)
	d.notePrompt(u)
	d.result.Usage.CompletionTokens += len(tokenIDs)

	event := Event{Index: index, TokenIDs: tokenIDs, Logprobs: logprobs, Usage: d.result.Usage}
	if d.texts != nil {
		d.texts[index].WriteString(u.text)
		event.Text, sample.Text = u.text, d.texts[index].String()
	}
	if u.finish == nil {
		return event, len(tokenIDs) > 0 || event.Text != "", nil
	}
	if err := d.finish(sample, u.finish); err != nil {
		return Event{}, false, err
	}
	event.Completion = sample
	if d.open == 0 {
		event.Result = &d.result
	}
	return event, true, nil
}

// end takes the stream's OK status, which is a success only if every sample has finished.
func (d *demux) end() error {
	if d.open == 0 {
		return nil
	}
	message := fmt.Sprintf("the stream ended with samples %v unfinished", d.unfinished())
	return &IncompleteStreamError{ProtocolError: ProtocolError{Message: message}, Partial: &d.result}
}

func (d *demux) unfinished() (indices []int) {
	for index, finished := range d.finished {
		if !finished {
			indices = append(indices, index)
		}
	}
	return indices
}

func (d *demux) indexOf(u update) (int, error) {
	// Upstream gives every unstreamed sample the index 0, so those are numbered by arrival.
	if !d.request.streamed && !d.link.OneSamplePerCall && u.index == 0 && d.open > 0 {
		return slices.Index(d.finished, false), nil
	}
	if u.index < 0 || u.index >= len(d.finished) {
		return 0, protocolErrorf("the server sent sample %d, but N is %d", u.index, len(d.finished))
	}
	if d.finished[u.index] {
		return 0, protocolErrorf("the server sent more of sample %d after its end", u.index)
	}
	return u.index, nil
}

// unseenTokens returns the tokens of u that no chunk has brought. Depending on the server, a last
// message holds the whole sample, or a last step that may have been sent already; its count tells.
func unseenTokens(u update, seen int) ([]uint32, error) {
	if u.finish == nil || seen == 0 && u.finish.totalTokens == 0 {
		return u.tokenIDs, nil
	}
	missing := u.finish.totalTokens - seen
	if missing > len(u.tokenIDs) {
		return nil, protocolErrorf("sample %d has %d tokens, but only %d arrived",
			u.index, u.finish.totalTokens, seen+len(u.tokenIDs))
	}
	if missing <= 0 {
		return nil, nil
	}
	return last(u.tokenIDs, missing), nil
}

// logprobsOf returns the records for tokenIDs, which are the last tokens of u.
func (d *demux) logprobsOf(tokenIDs []uint32, u update) ([]TokenLogprob, error) {
	if !d.request.wantsLogprobs() || len(tokenIDs) == 0 {
		return nil, nil
	}
	records := last(u.logprobs, len(tokenIDs))
	if !slices.EqualFunc(records, tokenIDs, func(record TokenLogprob, id uint32) bool { return record.TokenID == id }) {
		return nil, protocolErrorf("the logprobs of sample %d are missing or belong to other tokens", u.index)
	}
	if len(d.request.TokenIDsLogprob) > 0 && records[0].Requested == nil {
		return nil, d.link.ignored("TokenIDsLogprob")
	}
	if d.request.TopLogprobs > 0 && !u.hasTop {
		return nil, d.link.ignored("TopLogprobs")
	}
	return records, nil
}

// notePrompt counts the prompt once. Every message repeats its counts, or leaves them 0.
func (d *demux) notePrompt(u update) {
	usage := &d.result.Usage
	usage.PromptTokens = max(usage.PromptTokens, u.promptTokens)
	usage.CachedTokens = max(usage.CachedTokens, u.cachedTokens)
}

// notePromptLogprobs keeps the first copy. Every sample repeats them, some twice.
func (d *demux) notePromptLogprobs(u update) error {
	r, records := d.request, u.promptLogprobs
	// A text's length is known only once the server has told it.
	if r.Text != "" && u.promptTokens > 0 && r.PromptLogprobsFrom >= u.promptTokens {
		message := fmt.Sprintf("PromptLogprobsFrom must be below the prompt's length, %d", u.promptTokens)
		return &ServerError{Code: codes.InvalidArgument, Message: message}
	}
	if records == nil || !r.scoresPrompt() || d.result.PromptLogprobs != nil {
		return nil
	}
	if r.TopLogprobs > 0 && !u.promptHasTop && len(records) > 1 {
		return d.link.ignored("TopLogprobs")
	}
	// The request's ids are used, because upstream reports the vocabulary's last id as 0. With images or
	// a text prompt, only the server knows them.
	if r.knowsPromptIDs() {
		ids := r.InputIDs[r.logprobStart():]
		if len(records) < len(ids) {
			return protocolErrorf("the server scored %d of %d prompt tokens", len(records), len(ids))
		}
		records = last(records, len(ids))
		for i, id := range ids {
			records[i].TokenID = id
		}
	}
	d.result.PromptLogprobs = records[min(r.PromptLogprobsFrom, 1):]
	return nil
}

func (d *demux) finish(sample *Completion, end *finish) error {
	scoresNext := d.request.maxNewTokens() == 0 && len(d.request.TokenIDsLogprob) > 0
	scoresPrompt := d.request.scoresPrompt() && (sample.Index == 0 || !d.link.OneSamplePerCall)
	switch {
	case end.reason == aborted: // It may have ended before anything was computed.
	case scoresNext && end.nextTokenLogprobs == nil:
		return d.link.ignored("TokenIDsLogprob")
	case scoresPrompt && d.result.PromptLogprobs == nil:
		return d.link.ignored("PromptLogprobs")
	case d.request.HiddenStates && end.hiddenStates == nil:
		return d.link.ignored("HiddenStates")
	case d.request.wantsExperts() && end.routedExperts == nil:
		return d.link.ignored("RoutedExperts")
	}
	if scoresNext {
		sample.NextTokenLogprobs = end.nextTokenLogprobs
	}
	sample.ReasoningTokens = end.reasoningTokens
	sample.HiddenStates = end.hiddenStates
	sample.RoutedExperts = end.routedExperts
	sample.FinishReason = end.reason
	sample.MatchedTokenID = end.matchedTokenID
	sample.MatchedStop = end.matchedStop
	unnamed := end.reason == "stop" && end.matchedTokenID == nil && end.matchedStop == ""
	if d.link.UnnamedEOS && unnamed && len(sample.TokenIDs) > 0 {
		sample.MatchedTokenID = Ptr(sample.TokenIDs[len(sample.TokenIDs)-1])
	}
	d.noteVersions(end.weightVersions)
	d.finished[sample.Index] = true
	d.open--
	return nil
}

// noteVersions lists each version of the weights once, however many samples it had a part in.
func (d *demux) noteVersions(versions []string) {
	known := d.result.WeightVersions
	for _, version := range versions {
		if !slices.Contains(known, version) {
			d.result.WeightVersions = append(d.result.WeightVersions, version)
		}
	}
}

// appendDoubling doubles the capacity. The built-in append grows a long slice by only a quarter, and
// so would copy these large records five times.
func appendDoubling(records, more []TokenLogprob) []TokenLogprob {
	if len(records)+len(more) > cap(records) {
		records = slices.Grow(records, len(records)+len(more))
	}
	return append(records, more...)
}
