// Package pattern matches Python's regular expressions in a text that is still growing.
//
// Package regexp has no look-aheads, and neither it nor regexp2 can tell "no match" from "no match
// yet". So this package borrows regexp's compiler, and runs the program itself. It has no
// look-behinds, word boundaries, back-references, flags or possessive repeats. A dot matches a
// newline too. $ and \Z are the whole text's end, and \G, ^ and \A are a [Scanner]'s anchor.
package pattern

import (
	"errors"
	"regexp/syntax"
	"slices"
	"unicode/utf8"
)

// The time and the memory that each byte of a text may cost grow with the program's size.
const maxInstructions = 2000

// A Pattern is a compiled expression. It never changes, so goroutines may share it.
type Pattern struct {
	Source string
	// First holds the bytes that a match can begin at, away from the anchor and the text's end.
	First ByteSet
	// Prefix and Suffix are the literal texts that the pattern begins and ends with, if any.
	Prefix, Suffix string
	LooksAhead     bool

	program *syntax.Prog
	// names holds each group's name, by its number.
	names []string
	// looks holds the look-ahead that each instruction opens or closes, or nil.
	looks []*look
	// choiceAt numbers the instructions that branch, of which there are choices.
	choiceAt []int
	choices  int
}

// A look is a look-ahead, and next is the instruction that follows it.
type look struct {
	negative bool
	next     uint32
}

// Compile refuses an expression that is malformed, or that uses what this package lacks.
func Compile(source string) (*Pattern, error) {
	tree, err := parse(source)
	if err != nil {
		return nil, err
	}
	if hasGroupInLook(tree, false) {
		return nil, errors.New("it has a named group in a look-ahead")
	}
	p := &Pattern{Source: source, names: tree.CapNames(), Prefix: edge(tree, false), Suffix: edge(tree, true)}
	if p.program, err = syntax.Compile(tree.Simplify()); err != nil || len(p.program.Inst) > maxInstructions {
		return nil, errTooLarge
	}
	p.looks, p.choiceAt = make([]*look, len(p.program.Inst)), make([]int, len(p.program.Inst))
	for pc, inst := range p.program.Inst {
		if isChoice(&inst) {
			p.choiceAt[pc] = p.choices
			p.choices++
		} else if inst.Op == syntax.InstCapture && inst.Arg%2 == 0 && isLook(p.names[inst.Arg/2]) {
			p.link(uint32(pc), &look{negative: p.names[inst.Arg/2] == notAhead})
		}
	}
	for _, pc := range p.reached(uint32(p.program.Start)) {
		p.First.addStarts(&p.program.Inst[pc])
	}
	return p, nil
}

// HasGroup reports whether a group has this name.
func (p *Pattern) HasGroup(name string) bool { return slices.Contains(p.names, name) }

// Spells reports whether the pattern's literal parts can match marker.
func (p *Pattern) Spells(marker string) bool {
	places := make([]uint32, len(p.program.Inst))
	for pc := range places {
		places[pc] = uint32(pc)
	}
	for _, r := range marker {
		var next []uint32
		for _, pc := range places {
			if inst := &p.program.Inst[pc]; inst.Op == syntax.InstRune1 && inst.Rune[0] == r {
				next = append(next, inst.Out)
			}
		}
		if next == nil {
			return false
		}
		places = p.reached(next...)
	}
	return true
}

func isChoice(inst *syntax.Inst) bool {
	return inst.Op == syntax.InstAlt || inst.Op == syntax.InstAltMatch
}

// hasGroupInLook finds what a scanner cannot fill: it remembers that a look-ahead held, but not how.
func hasGroupInLook(tree *syntax.Regexp, isInLook bool) bool {
	return isInLook && tree.Name != "" && !isLook(tree.Name) || slices.ContainsFunc(tree.Sub, func(sub *syntax.Regexp) bool {
		return hasGroupInLook(sub, isInLook || isLook(tree.Name))
	})
}

// edge returns the literal that is written first or last. The last may be optional.
func edge(tree *syntax.Regexp, isLast bool) string {
	switch isPlain := tree.Op == syntax.OpConcat || tree.Op == syntax.OpCapture && tree.Name == ""; {
	case tree.Op == syntax.OpLiteral:
		return string(tree.Rune)
	case isLast && (isPlain || tree.Op == syntax.OpAlternate || tree.Op == syntax.OpQuest):
		return edge(tree.Sub[len(tree.Sub)-1], isLast)
	case isPlain:
		return edge(tree.Sub[0], isLast)
	}
	return ""
}

// walk visits each instruction that queue leads to, once. visit returns those that follow.
func (p *Pattern) walk(queue []uint32, visit func(pc uint32, inst *syntax.Inst) []uint32) {
	for seen := map[uint32]bool{}; len(queue) > 0; queue = queue[1:] {
		if pc := queue[0]; !seen[pc] {
			seen[pc] = true
			queue = append(queue, visit(pc, &p.program.Inst[pc])...)
		}
	}
}

func successors(inst *syntax.Inst) []uint32 {
	if isChoice(inst) {
		return []uint32{inst.Out, inst.Arg}
	}
	return []uint32{inst.Out}
}

// link ties l to the instruction that opens it and to the one that closes it.
func (p *Pattern) link(opening uint32, l *look) {
	p.looks[opening], p.LooksAhead = l, true
	p.walk([]uint32{opening}, func(pc uint32, inst *syntax.Inst) []uint32 {
		if inst.Op == syntax.InstCapture && inst.Arg == p.program.Inst[opening].Arg+1 {
			p.looks[pc], l.next = l, inst.Out
			return nil
		}
		return successors(inst)
	})
}

// reached returns the first instructions from these on that read a character, or that end a match or
// a look-ahead.
func (p *Pattern) reached(starts ...uint32) (found []uint32) {
	p.walk(starts, func(pc uint32, inst *syntax.Inst) []uint32 {
		switch l := p.looks[pc]; {
		case inst.Op >= syntax.InstRune || inst.Op == syntax.InstMatch || l != nil && inst.Arg%2 == 1:
			found = append(found, pc)
		case l != nil && l.negative:
			return []uint32{l.next}
		case inst.Op != syntax.InstFail && inst.Op != syntax.InstEmptyWidth:
			return successors(inst)
		}
		return nil
	})
	return found
}

// A ByteSet holds bytes that characters begin with.
type ByteSet [256]bool

// Add adds all of other.
func (s *ByteSet) Add(other *ByteSet) {
	for b, isIn := range other {
		s[b] = s[b] || isIn
	}
}

// Next returns the first place in text, from at on, whose byte is in the set, or else len(text).
func (s *ByteSet) Next(text string, at int) int {
	for at < len(text) && !s[text[at]] {
		at++
	}
	return at
}

// addStarts adds at least the characters that inst takes. One that reads none takes them all.
func (s *ByteSet) addStarts(inst *syntax.Inst) {
	takesAll := inst.Op < syntax.InstRune
	isWide := takesAll || slices.ContainsFunc(inst.Rune, func(r rune) bool { return r >= utf8.RuneSelf })
	for b := range s {
		if b < utf8.RuneSelf && (takesAll || inst.MatchRune(rune(b))) || b >= utf8.RuneSelf && isWide && utf8.RuneStart(byte(b)) {
			s[b] = true
		}
	}
}
