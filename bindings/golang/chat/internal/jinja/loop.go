package jinja

import "strings"

func (p *parser) forStatement() statement {
	wasInLoop := p.inLoop
	p.inLoop = true
	to := p.target()
	p.expect("in")
	source, condition := p.tuple(p.or), constant(true)
	guard := p.within(func() statement {
		if p.skips("if") {
			condition = p.expression()
		}
		return nil
	})
	if p.sees("recursive") {
		panic(unsupported("a recursive loop"))
	}
	body := p.within(func() statement {
		to.declareParameter(p.block)
		return p.body("else", "endfor")
	})
	p.inLoop = wasInLoop
	var otherwise *block
	if p.skips("else") {
		otherwise = p.within(func() statement { return p.body("endfor") })
	}
	p.expect("endfor")
	return func(s *scope, out *strings.Builder) jump {
		// The condition is tested as late as possible, since the body may change what it reads.
		state := &loop{source: s.guarded(s.iterate(source(s)).where(func(item any) bool {
			s.step(1)
			guard.charge(s.budget)
			inner := s.inner()
			to.assign(inner, item)
			return truth(condition(inner))
		}))}
		// For Jinja's else, a round that ends in break or continue does not count.
		anyFinished := false
		for ended := onward; ended != outOfLoop && state.advance(); {
			inner := s.inner()
			inner.set("loop", state)
			to.assign(inner, state.current)
			body.charge(s.budget)
			ended = body.run(inner, out)
			anyFinished = anyFinished || ended == onward
		}
		if otherwise != nil && !anyFinished {
			return otherwise.run(s.inner(), out)
		}
		return onward
	}
}

// A loop is the variable of that name. It reads ahead only when it is asked about later items.
type loop struct {
	source            iterator
	ahead             []any
	previous, current any
	// index counts from 1.
	index int
	// watched holds the arguments of the last call of changed.
	watched any
}

func (l *loop) readAhead() bool {
	item, ok := l.source()
	if ok {
		l.ahead = append(l.ahead, item)
	}
	return ok
}

func (l *loop) hasNext() bool { return len(l.ahead) > 0 || l.readAhead() }

func (l *loop) advance() bool {
	if !l.hasNext() {
		return false
	}
	l.previous, l.current, l.ahead = l.current, l.ahead[0], l.ahead[1:]
	l.index++
	return true
}

func (l *loop) remaining() int {
	for l.readAhead() {
	}
	return len(l.ahead)
}

func (l *loop) attribute(name string) (any, bool) {
	switch name {
	case "index":
		return int64(l.index), true
	case "index0":
		return int64(l.index - 1), true
	case "revindex":
		return int64(l.remaining() + 1), true
	case "revindex0":
		return int64(l.remaining()), true
	case "length":
		return int64(l.index + l.remaining()), true
	case "depth":
		return int64(1), true
	case "depth0":
		return int64(0), true
	case "first":
		return l.index == 1, true
	case "last":
		return !l.hasNext(), true
	case "previtem":
		return l.previous, l.index > 1
	case "nextitem":
		if l.hasNext() {
			return l.ahead[0], true
		}
	case "cycle":
		return function(func(_ *budget, a arguments) any {
			if len(a.positional) == 0 {
				panic(fault("loop.cycle got no items"))
			}
			return a.positional[(l.index-1)%len(a.positional)]
		}), true
	case "changed":
		return function(func(b *budget, a arguments) any {
			before := l.watched
			l.watched = tuple(a.positional...)
			return !b.equal(before, l.watched)
		}), true
	}
	return nil, false
}
