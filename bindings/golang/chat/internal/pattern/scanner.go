package pattern

import (
	"regexp/syntax"
	"strings"
	"unicode/utf8"
)

// These stand in for the end of a match.
const (
	// NoMatch means that the pattern does not match there, whatever text follows.
	NoMatch = -1
	// Undecided means that more text must come first.
	Undecided = -2
)

// A Scanner holds one text, and matches patterns in it. It belongs to one goroutine.
//
// It backtracks as Python does. An attempt that needs more text pauses, and resumes when it is asked
// for again, so the result never depends on how the text arrived. No branch that has failed at a
// place is tried there again, even by attempts that start apart, so the time is linear in the text.
type Scanner struct {
	// Anchor is where \G matches.
	Anchor int
	// IsWhole says that no more text will come.
	IsWhole bool

	text strings.Builder
	runs map[*Pattern]*run
}

// NewScanner begins with text.
func NewScanner(text string, isWhole bool) *Scanner {
	s := &Scanner{IsWhole: isWhole, runs: map[*Pattern]*run{}}
	s.Extend(text)
	return s
}

// Text returns all the text so far.
func (s *Scanner) Text() string { return s.text.String() }

// Extend adds whole characters to the text.
func (s *Scanner) Extend(more string) { s.text.WriteString(more) }

// Match returns the end of p's match at a place, or NoMatch or Undecided.
func (s *Scanner) Match(p *Pattern, at int) int {
	r := s.runs[p]
	if r == nil {
		r = &run{Pattern: p, start: -1, bounds: make([]int, p.program.NumCap)}
		s.runs[p] = r
	}
	if r.start != at || r.anchor != s.Anchor {
		r.restart(at, s.Anchor)
	}
	if r.result == Undecided {
		r.result = r.resume(s.Text(), s.IsWhole)
	}
	return r.result
}

// Groups returns the text of each named group that took part in p's latest match.
func (s *Scanner) Groups(p *Pattern) map[string]string {
	groups, bounds := map[string]string{}, s.runs[p].bounds
	for i, name := range p.names {
		if name != "" && 2*i < len(bounds) && bounds[2*i+1] >= 0 {
			groups[name] = s.Text()[bounds[2*i]:bounds[2*i+1]]
		}
	}
	return groups
}

// A run is one pattern's latest attempt, and what all its attempts have learnt.
type run struct {
	*Pattern
	start, anchor, result int
	// The attempt has reached this instruction and this place.
	pc uint32
	at int
	// trail holds what the attempt would undo, or try next, if it failed.
	trail []step
	// bounds holds where each group starts and ends, or -1.
	bounds []int
	// tried marks each choice and place that is on the trail or has failed. held marks those that led
	// to the end of their look-ahead.
	tried, held bitset
}

// A step is a choice, a look-ahead's opening, or a group's bound with the place that it replaced.
type step struct {
	pc uint32
	// isSecond is true once a choice has gone its second way.
	isSecond bool
	at       int
}

func (r *run) restart(at, anchor int) {
	for _, made := range r.trail { // These have not failed.
		if isChoice(&r.program.Inst[made.pc]) {
			r.tried.clear(r.choice(made.pc, made.at))
		}
	}
	if anchor != r.anchor { // What failed there may have wanted the anchor.
		for choice := anchor * r.choices; choice < (anchor+1)*r.choices; choice++ {
			r.tried.clear(choice)
			r.held.clear(choice)
		}
	}
	for i := range r.bounds {
		r.bounds[i] = -1
	}
	r.start, r.anchor, r.result = at, anchor, Undecided
	r.pc, r.at, r.trail = uint32(r.program.Start), at, r.trail[:0]
}

func (r *run) choice(pc uint32, at int) int { return at*r.choices + r.choiceAt[pc] }

func (r *run) resume(text string, isWhole bool) int {
	for {
		pc := r.pc
		inst := &r.program.Inst[pc]
		wantsEnd := inst.Op == syntax.InstEmptyWidth && syntax.EmptyOp(inst.Arg) == syntax.EmptyEndText
		if r.at == len(text) && !isWhole && (inst.Op >= syntax.InstRune || wantsEnd) {
			return Undecided
		}
		ok := true
		switch r.pc = inst.Out; inst.Op {
		case syntax.InstMatch:
			return r.at
		case syntax.InstFail:
			ok = false
		case syntax.InstNop:
		case syntax.InstAlt, syntax.InstAltMatch:
			ok = r.choose(pc)
		case syntax.InstCapture:
			ok = r.cross(pc, inst.Arg)
		case syntax.InstEmptyWidth:
			ok = wantsEnd && r.at == len(text) || !wantsEnd && r.at == r.anchor
		default:
			char, size := utf8.DecodeRuneInString(text[r.at:])
			ok = size > 0 && inst.MatchRune(char)
			r.at += size
		}
		if !ok && !r.backtrack() {
			return NoMatch
		}
	}
}

func (r *run) choose(pc uint32) bool {
	choice := r.choice(pc, r.at)
	if r.tried.has(choice) {
		return r.held.has(choice) && r.leaveLook()
	}
	r.tried.set(choice)
	r.trail = append(r.trail, step{pc: pc, at: r.at})
	return true
}

// cross passes the start or the end of a group.
func (r *run) cross(pc, bound uint32) bool {
	switch {
	case r.names[bound/2] == "":
	case r.looks[pc] == nil:
		r.trail = append(r.trail, step{pc: pc, at: r.bounds[bound]})
		r.bounds[bound] = r.at
	case bound%2 == 0:
		r.trail = append(r.trail, step{pc: pc, at: r.at})
	default:
		return r.leaveLook()
	}
	return true
}

// leaveLook ends the innermost look-ahead, whose inside has matched.
func (r *run) leaveLook() bool {
	for {
		last := r.trail[len(r.trail)-1]
		r.trail = r.trail[:len(r.trail)-1]
		if l := r.looks[last.pc]; l != nil {
			r.pc, r.at = l.next, last.at
			return !l.negative
		}
		r.held.set(r.choice(last.pc, last.at))
	}
}

// backtrack returns to the latest way that has not been tried, if there is one.
func (r *run) backtrack() bool {
	for len(r.trail) > 0 {
		last := &r.trail[len(r.trail)-1]
		inst, l := &r.program.Inst[last.pc], r.looks[last.pc]
		if isChoice(inst) && !last.isSecond {
			last.isSecond, r.pc, r.at = true, inst.Arg, last.at
			return true
		}
		r.trail = r.trail[:len(r.trail)-1]
		if l != nil && l.negative {
			r.pc, r.at = l.next, last.at
			return true
		}
		if l == nil && inst.Op == syntax.InstCapture {
			r.bounds[inst.Arg] = last.at
		}
	}
	return false
}

// A bitset grows as bits are set.
type bitset []uint64

func (b bitset) has(i int) bool { return i/64 < len(b) && b[i/64]&(1<<(i%64)) != 0 }

func (b bitset) clear(i int) {
	if b.has(i) {
		b[i/64] &^= 1 << (i % 64)
	}
}

func (b *bitset) set(i int) {
	if missing := i/64 + 1 - len(*b); missing > 0 {
		*b = append(*b, make([]uint64, missing)...)
	}
	(*b)[i/64] |= 1 << (i % 64)
}
