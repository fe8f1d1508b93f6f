package jinja

import (
	"regexp"
	"strconv"
	"strings"
)

var constants = map[string]any{"true": true, "True": true, "false": false, "False": false, "none": nil, "None": nil}

// primary parses a name, a literal, or anything in brackets.
func (p *parser) primary() expression {
	switch next := p.peek(); {
	case next.kind == nameToken:
		name := p.name()
		if value, ok := constants[name]; ok {
			return constant(value)
		}
		p.block.names[name] = true
		return func(s *scope) any { return s.get(name) }
	case next.kind == stringToken:
		var text strings.Builder
		for p.peek().kind == stringToken {
			text.WriteString(p.next().text)
		}
		return constant(text.String())
	case next.kind == numberToken:
		return constant(numberLiteral(p.next().text))
	case p.skips("(", ")"):
		return constant(tuple())
	case p.skips("("):
		inner := p.tuple(p.expression)
		p.expect(")")
		return inner
	case p.skips("["):
		var parts []expression
		p.until("]", func() { parts = append(parts, p.expression()) })
		return func(s *scope) any { return s.keep(list(evaluateAll(s, parts)...)) }
	case p.skips("{"):
		return p.dictLiteral()
	}
	panic(p.unexpected("a value"))
}

var leadingZero = regexp.MustCompile(`^0[0_]*[1-9][\d_]*$`)

func numberLiteral(text string) any {
	if whole, err := strconv.ParseInt(text, 0, 64); err == nil && !leadingZero.MatchString(text) {
		return whole
	}
	number, err := strconv.ParseFloat(strings.ReplaceAll(text, "_", ""), 64)
	if err != nil || !strings.ContainsAny(text, ".eE") {
		panic(unsupported("the number %s", text))
	}
	return number
}

func (p *parser) dictLiteral() expression {
	var keys, values []expression
	p.until("}", func() {
		keys = append(keys, p.expression())
		p.expect(":")
		values = append(values, p.expression())
	})
	return func(s *scope) any {
		made := new(dict)
		for i, key := range keys {
			made.set(key(s), values[i](s))
		}
		return s.keep(made)
	}
}

// A postfix is compiled code that works on the value to its left.
type postfix func(s *scope, subject any) any

func applyAll(s *scope, subject any, chain []postfix) any {
	for _, each := range chain {
		subject = each(s, subject)
	}
	return subject
}

func followedBy(subject expression, chain []postfix) expression {
	if len(chain) == 0 {
		return subject
	}
	return func(s *scope) any { return applyAll(s, subject(s), chain) }
}

// accessed parses a value with its attributes, subscripts and calls.
func (p *parser) accessed() expression {
	subject := p.primary()
	var chain []postfix
	for {
		switch {
		case p.skips("."):
			chain = append(chain, p.dotted())
		case p.skips("["):
			chain = append(chain, p.subscript())
			p.expect("]")
		case p.skips("("):
			chain = append(chain, p.call())
		default:
			return followedBy(subject, chain)
		}
	}
}

func (p *parser) dotted() postfix {
	if p.peek().kind == numberToken {
		index := integer(numberLiteral(p.next().text))
		return func(s *scope, subject any) any { return s.item(subject, index) }
	}
	name := p.name()
	return func(_ *scope, subject any) any { return attribute(subject, name) }
}

func (p *parser) subscript() postfix {
	bounds := []expression{constant(nil), constant(nil), constant(nil)}
	if !p.sees(":") {
		key := p.expression()
		if bounds[0] = key; !p.sees(":") {
			return func(s *scope, subject any) any { return s.item(subject, key(s)) }
		}
	}
	for i := 1; i < len(bounds) && p.skips(":"); i++ {
		if !p.sees(":", "]") {
			bounds[i] = p.expression()
		}
	}
	return func(s *scope, subject any) any {
		return s.keep(s.slice(subject, bounds[0](s), bounds[1](s), bounds[2](s)))
	}
}

func (p *parser) call() postfix {
	given := p.arguments()
	return func(s *scope, callee any) any { return call(s.budget, callee, given(s)) }
}

func noArguments(*scope) arguments { return arguments{} }

func (p *parser) filter() postfix {
	name, given := p.name(), noArguments
	if p.skips("(") {
		given = p.arguments()
	}
	if filters[name] == nil {
		p.block.unknown = append(p.block.unknown, "the filter "+name)
	}
	return func(s *scope, subject any) any { return s.filter(name, subject, given(s)) }
}

func (p *parser) test() postfix {
	negated := p.skips("not")
	name, given := p.name(), noArguments
	if p.skips("(") {
		given = p.arguments()
	} else if p.sees("[", "{") || p.peek().kind != markToken && !p.sees("else", "or", "and") {
		only := p.accessed()
		given = func(s *scope) arguments { return arguments{positional: []any{only(s)}} }
	}
	if tests[name] == nil {
		p.block.unknown = append(p.block.unknown, "the test "+name)
	}
	return func(s *scope, subject any) any { return s.test(name, subject, given(s)) != negated }
}
