package replies

import (
	"slices"
	"strings"
	"unicode/utf8"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/pattern"
)

// maxOpener is how many characters at a prompt's end are searched for an opener.
const maxOpener = 200

// A delimiter opens a field, or else closes one or is passed over.
type delimiter struct {
	pattern *pattern.Pattern
	opens   *field
	// Of the delimiters that match at one place, only those of the lowest rank count.
	rank int
}

// A watch is the delimiters that are looked for together, and the bytes that they begin with.
type watch struct {
	delimiters []delimiter
	first      pattern.ByteSet
}

func (w *watch) add(d delimiter) {
	if d.pattern != nil {
		w.delimiters = append(w.delimiters, d)
		w.first.Add(&d.pattern.First)
	}
}

// watchInside gives the closer rank 0, and what is only to be passed over rank 1.
func watchInside(closer, skipped *pattern.Pattern) *watch {
	w := new(watch)
	w.add(delimiter{pattern: closer})
	w.add(delimiter{pattern: skipped, rank: 1})
	return w
}

// A format is the fields that one chat's replies may have, from one template or several, arranged
// for a [Parser]. It never changes, so goroutines may share it.
type format struct {
	fields             []*field
	implicit, thinking *field
	// anchor, if there is one, precedes the reply.
	anchor *pattern.Pattern

	atFirst, later         watch
	inside, inBlankThought map[*field]*watch
	// shownOpeners are those of text and reasoning, which a prompt may end with.
	shownOpeners watch
}

// newFormat lets a fallback open only where none of fields does.
func newFormat(fields, fallbacks []*field) *format {
	known := &format{
		fields: slices.Concat(fields, fallbacks),
		inside: map[*field]*watch{}, inBlankThought: map[*field]*watch{},
	}
	known.shownOpeners.first['<'], known.shownOpeners.first['['] = true, true
	for i, f := range known.fields {
		outside := delimiter{pattern: f.opener, opens: f}
		if f.opener == nil {
			if outside = (delimiter{pattern: f.closer}); known.implicit == nil {
				known.implicit = f
			}
		}
		if i >= len(fields) {
			outside.rank = 1
		}
		if known.atFirst.add(outside); f.opener == nil || f.repeats || f.role != reasoningRole {
			known.later.add(outside)
		}
		if f.role == reasoningRole && known.thinking == nil {
			known.thinking = f
		}
		if f.role == reasoningRole || f.role == textRole {
			known.shownOpeners.add(delimiter{pattern: f.opener})
		}
		// A model may repeat the opener. One that looks ahead could hold back the whole thought.
		repeated := f.opener
		if repeated != nil && repeated.LooksAhead {
			repeated = nil
		}
		known.inside[f], known.inBlankThought[f] = watchInside(f.closer, f.shield), watchInside(f.closer, repeated)
	}
	return known
}

// spells reports whether a special token is part of a marker, and so must survive decoding.
func (known *format) spells(token string) bool {
	inPattern := func(p *pattern.Pattern) bool { return p != nil && p.Spells(token) }
	inQuote := func(q quote) bool { return strings.Contains(q.opening, token) || strings.Contains(q.closing, token) }
	return slices.ContainsFunc(known.fields, func(f *field) bool {
		return inPattern(f.opener) || inPattern(f.closer) || inPattern(f.content.tag) || slices.ContainsFunc(f.content.quotes, inQuote)
	})
}

// tail returns the end of a prompt that is already part of the reply.
func (known *format) tail(prompt, prefill string) string {
	if known.anchor != nil {
		scanner := pattern.NewScanner(prompt, true)
		for at := len(prompt) - 1; at >= 0; at-- {
			if !known.anchor.First[prompt[at]] {
				continue
			}
			if end := scanner.Match(known.anchor, at); end >= 0 {
				return prompt[end:]
			}
		}
	}
	end := strings.LastIndex(prompt, trim(prefill))
	if end < 0 {
		end = len(prompt)
	}
	start := end
	for range maxOpener {
		_, size := utf8.DecodeLastRuneInString(prompt[:start])
		start -= size
	}
	scanner, solid := pattern.NewScanner(prompt[start:end], true), trimRight(prompt[start:end])
	openers := &known.shownOpeners
	for at := openers.first.Next(solid, 0); at < len(solid); at = openers.first.Next(solid, at+1) {
		scanner.Anchor = at
		for _, opener := range openers.delimiters {
			if scanner.Match(opener.pattern, at) >= len(solid) {
				return prompt[start+at:]
			}
		}
	}
	return prompt[end:]
}
