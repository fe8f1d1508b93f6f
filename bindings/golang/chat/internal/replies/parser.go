// Package replies splits a chat reply, as it grows, into reasoning, text and tool calls.
//
// It interprets transformers' response_template by the rules of the Python client's text/_replies,
// and from the same table of formats.
package replies

import (
	"maps"
	"math"
	"strings"
	"unicode/utf8"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/pattern"
)

// A Delta is what a reply has gained, or all of a reply.
type Delta struct {
	Text, Reasoning string
	Calls           []Call
}

// A Parser interprets a format for one sample. It belongs to one goroutine.
//
// What it has returned is never taken back, and what only looked like a tool call comes out as text.
type Parser struct {
	format  *format
	tools   Tools
	scanner *pattern.Scanner
	// state reads on from at, and returns whether to go on without more input.
	state func(*Parser) bool
	at    int
	// The prompt's tail lies before shownFrom, and the stop after shownTo.
	shownFrom, shownTo int

	// field is the open one, or nil outside all. The rest describes the latest to have opened.
	field                        *field
	groups                       map[string]string
	openedAt, bodyStart, bodyEnd int
	brackets                     brackets
	closerBegan                  bool

	stretch stretch
	// seen says which roles have had something.
	seen   [roles]bool
	output [roles]strings.Builder
	calls  []Call
}

// newParser takes the end of the prompt that begins the reply. isThinking says that the reply begins
// inside a thinking block, whatever the tail says.
func newParser(known *format, tools Tools, tail string, isThinking bool) *Parser {
	p := &Parser{
		format: known, tools: tools, scanner: pattern.NewScanner(tail, false), state: (*Parser).outside,
		shownFrom: len(tail), shownTo: math.MaxInt, openedAt: -1, stretch: newStretch(known.implicit, false, false),
	}
	if tail != "" {
		p.run()
		p.calls = nil
	}
	if isThinking && !p.isThinking() && known.thinking != nil {
		p.open(known.thinking, p.at, map[string]string{})
	}
	return p
}

// Push takes whole characters, and returns what they settle.
func (p *Parser) Push(text string) Delta {
	before := p.mark()
	p.scanner.Extend(text)
	p.run()
	return p.since(before)
}

// Finish is Push for the reply's last text. stop is what was trimmed from its end, which may close a
// call but is never shown.
func (p *Parser) Finish(text, stop string) Delta {
	before := p.mark()
	p.scanner.Extend(text)
	p.shownTo = len(p.scanner.Text())
	p.scanner.Extend(stop)
	p.run()
	p.scanner.IsWhole = true
	p.run()
	p.output[p.stretch.role].WriteString(p.stretch.rest())
	if p.openedAt < 0 && p.format.implicit == nil {
		p.output[textRole].WriteString(p.output[markupRole].String())
	}
	return p.since(before)
}

// All returns the sum of the deltas so far.
func (p *Parser) All() Delta { return p.since(mark{}) }

// A mark is how much a parser had returned.
type mark struct{ text, reasoning, calls int }

func (p *Parser) mark() mark {
	return mark{p.output[textRole].Len(), p.output[reasoningRole].Len(), len(p.calls)}
}

func (p *Parser) since(m mark) Delta {
	return Delta{p.output[textRole].String()[m.text:], p.output[reasoningRole].String()[m.reasoning:], p.calls[m.calls:]}
}

func (p *Parser) isThinking() bool { return p.stretch.role == reasoningRole }

func (p *Parser) run() {
	for p.state(p) {
	}
}

func (p *Parser) outside() bool {
	found, end := p.next()
	switch {
	case found == nil:
		return false
	case found.opens != nil:
		p.open(found.opens, end, p.scanner.Groups(found.pattern))
	default: // The implicit field's closer is only dropped.
		p.close(end, p.stretch.isBlank && p.stretch.dropsLead)
	}
	return true
}

func (p *Parser) open(f *field, end int, groups map[string]string) {
	p.field, p.groups, p.openedAt = f, groups, p.at
	p.at, p.scanner.Anchor, p.bodyStart = end, end, end
	if p.state = (*Parser).inside; f.streams() {
		p.stretch = newStretch(f, false, p.seen[f.role])
	} else if f.isBracketed {
		p.state, p.brackets = (*Parser).inBrackets, brackets{content: f.content, at: end}
	}
}

func (p *Parser) inside() bool {
	found, end := p.next()
	switch {
	case found == nil && (p.field.streams() || !p.scanner.IsWhole):
		return false
	case found == nil && p.field.closer != nil:
		p.giveUp(p.at)
	case found == nil:
		p.finish(p.at, p.at)
	case found.rank > 0:
		p.at = end
	case p.field.streams():
		if p.field.role == reasoningRole {
			p.seen[markupRole] = true // Even an empty thought is the reply's only one.
		}
		p.close(end, true)
	default:
		maps.Copy(p.groups, p.scanner.Groups(found.pattern))
		p.finish(p.at, end)
	}
	return true
}

func (p *Parser) inBrackets() bool {
	end, ok := p.brackets.end(p.scanner.Text(), p.scanner.IsWhole)
	if ok {
		p.state, p.at, p.bodyEnd, p.closerBegan = (*Parser).afterBrackets, end, end, false
	} else if p.scanner.IsWhole {
		p.giveUp(len(p.scanner.Text()))
	}
	return ok || p.scanner.IsWhole
}

// afterBrackets takes the closer if it is next. That may begin with whitespace, or follow it.
func (p *Parser) afterBrackets() bool {
	text, end := p.scanner.Text(), p.bodyEnd
	if closer := p.field.closer; closer != nil {
		next, size := utf8.DecodeRuneInString(text[p.at:])
		switch matched := p.scanner.Match(closer, p.at); {
		case matched == pattern.Undecided:
			p.closerBegan = true
			return false
		case matched >= 0:
			maps.Copy(p.groups, p.scanner.Groups(closer))
			end = matched
		case pattern.IsSpace(next):
			p.at += size
			return true
		}
	}
	if p.scanner.IsWhole && p.closerBegan { // The reply's end has cut it short.
		end = len(text)
	}
	p.finish(p.bodyEnd, end)
	return true
}

// finish ends a field that could not be shown as it came.
func (p *Parser) finish(bodyEnd, end int) {
	f, text := p.field, p.scanner.Text()
	value := f.value(text[p.bodyStart:bodyEnd], p.groups)
	var calls []Call
	if f.role == callsRole {
		calls = p.tools.calls(f, text[p.openedAt:p.bodyStart], value)
	}
	if shown, ok := value.(string); ok && f.role != callsRole {
		if p.seen[f.role] {
			shown = f.join + shown
		}
		p.output[f.role].WriteString(shown)
	} else if p.calls = append(p.calls, calls...); calls == nil {
		p.giveUp(end)
		return
	}
	p.seen[f.role] = p.seen[f.role] || f.role != markupRole
	p.close(end, true)
}

// giveUp makes text of a field that is malformed or cut short, unless it is only markup.
func (p *Parser) giveUp(end int) {
	if p.field.role == markupRole {
		p.close(end, true)
		return
	}
	if p.stretch.role != textRole {
		p.stretch = newStretch(nil, false, false)
		p.stretch.role = textRole
	}
	p.field, p.at, p.state = nil, p.openedAt, (*Parser).outside
	p.show(end)
}

func (p *Parser) close(end int, followsField bool) {
	implicit := p.format.implicit
	p.stretch = newStretch(implicit, followsField, implicit != nil && p.seen[implicit.role])
	p.field, p.state, p.at, p.scanner.Anchor = nil, (*Parser).outside, end, end
}

// next passes on text up to the next delimiter, and returns that and its end, or nil if none is there yet.
func (p *Parser) next() (best *delimiter, bestEnd int) {
	text := p.scanner.Text()
	for {
		if p.at != p.scanner.Anchor {
			if p.pass(p.watch().first.Next(text, p.at)); p.at == len(text) && !p.scanner.IsWhole {
				return nil, 0
			}
		}
		watched := p.watch().delimiters
		for i := range watched {
			each := &watched[i]
			switch end := p.scanner.Match(each.pattern, p.at); {
			case end == pattern.Undecided:
				return nil, 0
			case end == pattern.NoMatch || end == p.at && !p.mayBeEmpty(each):
			case best == nil || each.rank < best.rank || each.rank == best.rank && end > bestEnd:
				best, bestEnd = each, end
			}
		}
		if best != nil || p.at == len(text) {
			return best, bestEnd
		}
		_, size := utf8.DecodeRuneInString(text[p.at:])
		p.pass(p.at + size)
	}
}

// mayBeEmpty lets an empty match count only where it cannot be found again and again.
func (p *Parser) mayBeEmpty(d *delimiter) bool {
	if p.field != nil {
		return d.rank == 0
	}
	return d.opens != nil && p.openedAt < p.at && p.at < len(p.scanner.Text())
}

func (p *Parser) watch() *watch {
	switch {
	case p.field == nil && p.seen == [roles]bool{}:
		return &p.format.atFirst
	case p.field == nil:
		return &p.format.later
	case p.isThinking() && p.stretch.isBlank && p.field.streams():
		return p.format.inBlankThought[p.field]
	}
	return p.format.inside[p.field]
}

func (p *Parser) pass(end int) {
	if p.field == nil || p.field.streams() {
		p.show(end)
	}
	p.at = end
}

func (p *Parser) show(end int) {
	text, s := p.scanner.Text(), &p.stretch
	if p.at < p.shownFrom {
		s.skip(text[p.at:min(end, p.shownFrom)])
	}
	if from, to := max(p.at, p.shownFrom), min(end, p.shownTo); from < to {
		p.output[s.role].WriteString(s.write(text[from:to]))
	}
	if p.at = end; !s.isBlank && s.role != markupRole {
		p.seen[s.role] = true
	}
}
