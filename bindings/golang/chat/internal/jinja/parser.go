package jinja

import (
	"slices"
	"strings"
)

// An expression is compiled code that gives a value.
type expression func(*scope) any

// A statement is compiled code that writes to out.
type statement func(s *scope, out *strings.Builder) jump

// A jump is how a statement ended.
type jump int

const (
	onward jump = iota
	nextRound
	outOfLoop
)

// A parser turns one template's tokens into closures.
type parser struct {
	tokens []token
	at     int
	// block is the one that is being parsed, and blocks are all so far.
	block  *block
	blocks []*block
	// depth counts the statements that are open.
	depth int
	// inLoop says whether break and continue have a loop to refer to.
	inLoop bool
}

func parse(tokens []token) *block {
	p := &parser{tokens: tokens}
	body := p.within(func() statement { return p.statements() })
	for _, each := range p.blocks {
		each.finish()
	}
	return body
}

// within parses code that has variables of its own.
func (p *parser) within(parseBody func() statement) *block {
	b, start := &block{outer: p.block, names: map[string]bool{}}, p.at
	p.block, p.blocks = b, append(p.blocks, b)
	b.body = parseBody()
	p.block, b.tokens = b.outer, p.at-start
	return b
}

func (p *parser) peek() token { return p.tokens[p.at] }

func (p *parser) next() token {
	if p.peek().kind == endToken {
		panic(fault("it ends inside a block"))
	}
	p.at++
	return p.tokens[p.at-1]
}

// sees reports whether the next token is one of these words or marks.
func (p *parser) sees(texts ...string) bool {
	next := p.peek()
	return (next.kind == nameToken || next.kind == markToken) && slices.Contains(texts, next.text)
}

// skips takes the next tokens if they are these words or marks, in this order.
func (p *parser) skips(texts ...string) bool {
	start := p.at
	for _, text := range texts {
		if !p.sees(text) {
			p.at = start
			return false
		}
		p.at++
	}
	return true
}

func (p *parser) expect(text string) {
	if !p.skips(text) {
		panic(p.unexpected(text))
	}
}

func (p *parser) name() string {
	if p.peek().kind != nameToken {
		panic(p.unexpected("a name"))
	}
	return p.next().text
}

func (p *parser) unexpected(wanted string) failure {
	var before []string
	for _, each := range p.tokens[max(0, p.at-6):p.at] {
		before = append(before, each.text)
	}
	return fault("expected %s after %.120q, but got %.40q", wanted, strings.Join(before, " "), p.peek().text)
}

// until parses items with commas between them, and then the closing bracket.
func (p *parser) until(closing string, parseItem func()) {
	for !p.skips(closing) {
		if parseItem(); !p.sees(closing) {
			p.expect(",")
		}
	}
}
