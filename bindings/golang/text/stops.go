package text

import (
	"cmp"
	"slices"
	"strings"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

// A stopMatcher passes text through until a stop string appears, and never passes part of one. It
// can work on bytes, because valid UTF-8 matches valid UTF-8 only between characters. Its time is
// linear in the text, because a place that is ruled out as the start or the end of a stop string is
// not tried again.
type stopMatcher struct {
	stops []string
	held  string
	// matched is the stop string that appeared. If one feed brings several, it is the first in the
	// list.
	matched string
}

// feed returns how many more bytes are now safe to show. It must not be called after a match.
func (m *stopMatcher) feed(text string) int {
	text = m.held + text
	safe, longest := len(text), 0
	for _, stop := range m.stops {
		from := max(0, len(m.held)-len(stop)+1)
		if at := strings.Index(text[from:], stop); at >= 0 {
			m.matched, safe = cmp.Or(m.matched, stop), min(safe, from+at)
		}
		longest = max(longest, len(stop))
	}
	if m.matched != "" {
		m.held = ""
		return safe
	}
	for at := max(0, len(text)-longest+1); at < safe; at++ {
		if slices.ContainsFunc(m.stops, func(stop string) bool { return strings.HasPrefix(stop, text[at:]) }) {
			safe = at
		}
	}
	m.held = text[safe:]
	return safe
}

// ownStops ends one sample at a stop string, for a server that cannot. It keeps the tokens up to
// the match, from which it makes the completion. It belongs to the goroutine of its call.
type ownStops struct {
	raw      *tokenizer.Decoder
	matcher  stopMatcher
	ids      []uint32
	logprobs []scheduler.TokenLogprob
}

// cut makes event what a server with a tokenizer would have sent, and reports whether it had to.
func (o *ownStops) cut(event *scheduler.Event) bool {
	for i, id := range event.TokenIDs {
		if o.matcher.feed(o.raw.Push(id)); o.matcher.matched != "" {
			event.TokenIDs, event.Logprobs = event.TokenIDs[:i+1], event.Logprobs[:min(i+1, len(event.Logprobs))]
			break
		}
	}
	o.ids, o.logprobs = append(o.ids, event.TokenIDs...), append(o.logprobs, event.Logprobs...)
	if o.matcher.matched == "" {
		return false
	}
	event.Completion = &scheduler.Completion{
		Index: event.Index, TokenIDs: o.ids, Logprobs: o.logprobs,
		FinishReason: "stop", MatchedStop: o.matcher.matched,
	}
	return true
}
