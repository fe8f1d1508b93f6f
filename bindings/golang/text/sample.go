package text

import (
	"cmp"
	"slices"
	"strings"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

// sampleText is one sample's text as it grows: whole characters, without whatever stops it. It does
// not depend on how the tokens were split into messages. It belongs to the goroutine of its call.
//
// Servers look for stop strings in the raw text, where special tokens are kept. To agree with them,
// this matches on the raw text too, and releases the shown text of what the matcher lets through.
type sampleText struct {
	all strings.Builder
	// start is the tokenizer while this sample is to begin the whole text and has shown nothing. It
	// is nil otherwise.
	start *tokenizer.Tokenizer
	// padding is the space before the text's first word, which all holds and the caller does not get.
	padding int

	// isMarker picks the special tokens that show although shown skips them.
	isMarker func(id uint32) bool

	shown, raw *tokenizer.Decoder
	matcher    stopMatcher
	held       []piece
	// cleared counts the raw bytes of held that the matcher has let through.
	cleared int

	// A stop token is streamed before the message that names it, so a likely one has to wait. Any
	// other "matched" token ended a grammar, and belongs to the text.
	mayStop func(id uint32) bool
	// waiting holds at most one token, which may turn out to be the stop token.
	waiting []uint32
}

// A piece is one token's text with and without special tokens.
type piece struct{ raw, shown string }

func newSampleText(t *tokenizer.Tokenizer, request *scheduler.Request, keepSpecials bool, markers []uint32) *sampleText {
	eos, hasEOS := t.TokenID(t.NamedTokens()["eos_token"])
	// A constraint ends in EOS whatever IgnoreEOS says.
	constrained := cmp.Or(request.Regex, request.JSONSchema, request.EBNF, request.StructuralTag) != ""
	s := &sampleText{
		shown:   t.NewDecoderAfter(request.InputIDs, !keepSpecials),
		raw:     t.NewDecoderAfter(request.InputIDs, false),
		matcher: stopMatcher{stops: request.Stop},
		isMarker: func(id uint32) bool {
			return len(markers) > 0 && !keepSpecials && t.IsSpecial(id) && slices.Contains(markers, id)
		},
		mayStop: func(id uint32) bool {
			return (constrained || !request.IgnoreEOS) &&
				(t.IsSpecial(id) || hasEOS && id == eos || slices.Contains(request.StopTokenIDs, id))
		},
	}
	// A text's first word has no space before it, unless a constraint has counted that space.
	isText := func(id uint32) bool { return !t.IsSpecial(id) }
	if !keepSpecials && !constrained && !slices.ContainsFunc(request.InputIDs, isText) {
		s.start = t
	}
	return s
}

// text returns all that has been shown.
func (s *sampleText) text() string { return s.since(0) }

func (s *sampleText) since(offset int) string {
	return s.all.String()[min(max(offset, s.padding), s.all.Len()):]
}

// push returns the text that is now safe to show. With the sample's end, that is all that was held
// back and turned out to be no stop.
func (s *sampleText) push(ids []uint32, end *scheduler.Completion) string {
	before := s.all.Len()
	for _, id := range ids {
		s.showWaiting()
		if s.waiting = append(s.waiting, id); !s.mayStop(id) {
			s.showWaiting()
		}
	}
	if end != nil {
		if len(s.waiting) > 0 && !stoppedBy(end, s.waiting[0]) {
			s.showWaiting()
		}
		s.feed(piece{s.raw.Flush(), s.shown.Flush()})
		s.release(len(s.matcher.held))
	}
	return s.since(before)
}

func stoppedBy(end *scheduler.Completion, id uint32) bool {
	return end.FinishReason == "stop" && end.MatchedStop == "" &&
		(end.MatchedTokenID == nil || *end.MatchedTokenID == id)
}

func (s *sampleText) showWaiting() {
	for _, id := range s.waiting {
		next := piece{s.raw.Push(id), s.shown.Push(id)}
		if s.isMarker(id) { // It ends a broken character, as in the raw text.
			s.shown.Flush()
			next.shown = next.raw
		}
		if s.start != nil && next.shown != "" {
			// Decode takes the token for a whole text, and so leaves out any padding.
			if whole := s.start.Decode([]uint32{id}, true); next.shown == " "+whole {
				s.padding = len(" ")
			}
			s.start = nil
		}
		s.feed(next)
	}
	s.waiting = s.waiting[:0]
}

func (s *sampleText) feed(next piece) {
	if s.matcher.matched == "" {
		s.held = append(s.held, next)
		s.release(s.matcher.feed(next.raw))
	}
}

func (s *sampleText) release(cleared int) {
	s.cleared += cleared
	for ; len(s.held) > 0; s.held = s.held[1:] {
		first := &s.held[0]
		if len(first.raw) > s.cleared {
			if first.raw == first.shown { // Otherwise it is a special token, which shows whole or not.
				s.all.WriteString(first.raw[:s.cleared])
				rest := first.raw[s.cleared:]
				*first, s.cleared = piece{rest, rest}, 0
			}
			return
		}
		s.all.WriteString(first.shown)
		s.cleared -= len(first.raw)
	}
}
