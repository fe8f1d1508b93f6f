package jinja

import (
	"slices"
	"strings"
)

func (p *parser) macroStatement() statement {
	name := p.name()
	p.block.assigns(name)
	p.expect("(")
	define := p.macro(name, p.parameters, "endmacro")
	return func(s *scope, _ *strings.Builder) jump {
		s.set(name, define(s))
		return onward
	}
}

// callStatement parses a call that passes its body on, as the macro named caller.
func (p *parser) callStatement() statement {
	var signature []parameter
	if p.skips("(") {
		signature = p.parameters()
	}
	callee := p.primary()
	p.expect("(")
	given := p.arguments()
	define := p.macro("caller", func() []parameter { return signature }, "endcall")
	return output(func(s *scope) any {
		called, a := callee(s), given(s)
		a.name("caller", define(s))
		return text(call(s.budget, called, a))
	})
}

type parameter struct {
	name string
	// fallback is nil if there is no default.
	fallback expression
}

func (p *parser) parameters() (signature []parameter) {
	p.until(")", func() {
		next := parameter{name: p.name()}
		if p.skips("=") {
			next.fallback = p.expression()
		} else if len(signature) > 0 && signature[len(signature)-1].fallback != nil {
			panic(fault("the parameter %s needs a default, as the one before it has one", next.name))
		}
		signature = append(signature, next)
	})
	return signature
}

// A macro is a definition. Unlike a function, it is not yet tied to the scope that it stands in.
type macro struct {
	name      string
	signature []parameter
	body      *block
	// special holds those of varargs, kwargs and caller that the body uses, and so accepts.
	special map[string]bool
}

// macro parses a signature, if there is one, and a body.
func (p *parser) macro(name string, parseSignature func() []parameter, end string) func(*scope) function {
	m, wasInLoop, firstBlock := &macro{name: name, special: map[string]bool{}}, p.inLoop, len(p.blocks)
	p.inLoop = false
	m.body = p.within(func() statement {
		if parseSignature != nil {
			m.signature = parseSignature()
		}
		for _, each := range m.signature {
			p.block.names[each.name] = true
		}
		return p.bodyThrough(end)
	})
	p.inLoop = wasInLoop
	for _, word := range []string{"varargs", "kwargs", "caller"} {
		m.special[word] = !slices.ContainsFunc(m.signature, func(each parameter) bool { return each.name == word }) &&
			slices.ContainsFunc(p.blocks[firstBlock:], func(b *block) bool { return b.names[word] && !slices.Contains(b.fresh, word) })
	}
	return func(home *scope) function {
		return func(_ *budget, a arguments) any { return m.call(home, a) }
	}
}

func (m *macro) call(home *scope, a arguments) string {
	if home.ended {
		panic(unsupported("a call of %s after the end of the block that defines it", m.name))
	}
	s := home.inner()
	s.step(1)
	m.body.charge(s.budget)
	s.calls++
	limit(s.calls, maxDepth, "nested macro calls")
	m.bind(s, a)
	var out strings.Builder
	m.body.run(s, &out)
	s.calls--
	return out.String()
}

func (m *macro) bind(s *scope, a arguments) {
	var missing []parameter
	for _, each := range m.signature {
		value, ok := a.take(each.name)
		if s.set(each.name, value); !ok && each.fallback != nil {
			missing = append(missing, each)
		}
	}
	if m.special["varargs"] {
		s.set("varargs", s.keep(tuple(a.positional...)))
		a.positional = nil
	}
	if m.special["caller"] {
		caller, _ := a.takeNamed("caller")
		s.set("caller", caller)
	}
	if m.special["kwargs"] {
		s.set("kwargs", s.keep(a.keywords()))
		a.named = nil
	}
	a.finish()
	for _, each := range missing {
		s.set(each.name, each.fallback(s))
	}
}
