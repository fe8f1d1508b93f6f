package jinja

import "strings"

// statements parses up to a tag that begins with one of ends, and leaves that word to the caller.
func (p *parser) statements(ends ...string) statement {
	p.depth++
	limit(p.depth-1, maxDepth, "nested blocks")
	var body []statement
	for len(ends) > 0 || p.peek().kind != endToken {
		if next := p.next(); next.kind == dataToken {
			body = append(body, output(constant(next.text)))
		} else if next.text == "{{" {
			body = append(body, output(p.tuple(p.expression)))
			p.expect("}}")
		} else if p.sees(ends...) {
			break
		} else {
			body = append(body, p.statement())
			p.expect("%}")
		}
	}
	p.depth--
	return func(s *scope, out *strings.Builder) jump {
		for _, each := range body {
			if ended := each(s, out); ended != onward {
				return ended
			}
		}
		return onward
	}
}

// body ends the tag that opens a statement, and parses what the statement encloses.
func (p *parser) body(ends ...string) statement {
	p.skips(":")
	p.expect("%}")
	return p.statements(ends...)
}

func (p *parser) bodyThrough(end string) statement {
	body := p.body(end)
	p.expect(end)
	return body
}

func output(value expression) statement {
	return func(s *scope, out *strings.Builder) jump {
		s.write(out, str(value(s)))
		return onward
	}
}

func (p *parser) statement() statement {
	switch word := p.name(); word {
	case "if":
		return p.ifStatement()
	case "for":
		return p.forStatement()
	case "set":
		return p.setStatement()
	case "with":
		return p.withStatement()
	case "macro":
		return p.macroStatement()
	case "call":
		return p.callStatement()
	case "filter":
		return p.captured("endfilter", true, func(s *scope, out *strings.Builder, value any) { s.write(out, text(value)) })
	case "generation": // It only marks the assistant's text for training.
		body := p.macro("generation", nil, "endgeneration")
		return output(func(s *scope) any { return body(s)(s.budget, arguments{}) })
	case "break", "continue":
		if !p.inLoop {
			panic(fault("%s is outside a loop", word))
		}
		to := map[string]jump{"break": outOfLoop, "continue": nextRound}[word]
		return func(*scope, *strings.Builder) jump { return to }
	default:
		panic(unsupported("the tag %q", word))
	}
}

func (p *parser) ifStatement() statement {
	var conditions []expression
	var bodies []statement
	unknown := len(p.block.unknown)
	p.block.branches++
	for more := true; more; more = p.skips("elif") {
		conditions = append(conditions, p.tuple(p.or))
		bodies = append(bodies, p.body("elif", "else", "endif"))
	}
	if p.skips("else") {
		conditions, bodies = append(conditions, constant(true)), append(bodies, p.body("endif"))
	}
	p.expect("endif")
	p.block.branches--
	p.block.unknown = p.block.unknown[:unknown]
	return func(s *scope, out *strings.Builder) jump {
		for i, condition := range conditions {
			if truth(condition(s)) {
				return bodies[i](s, out)
			}
		}
		return onward
	}
}

func (p *parser) setStatement() statement {
	to := p.target()
	defer to.declare(p.block) // The value is read first.
	if !p.skips("=") {
		return p.captured("endset", p.skips("|"), func(s *scope, _ *strings.Builder, value any) { to.assign(s, value) })
	}
	value := p.tuple(p.expression)
	return func(s *scope, _ *strings.Builder) jump {
		to.assign(s, value(s))
		return onward
	}
}

// captured parses a block whose text goes through filters, if it has any, and then to use.
func (p *parser) captured(end string, hasFilter bool, use func(*scope, *strings.Builder, any)) statement {
	var chain []postfix
	body := p.within(func() statement {
		for ; hasFilter; hasFilter = p.skips("|") {
			chain = append(chain, p.filter())
		}
		return p.bodyThrough(end)
	})
	return func(s *scope, out *strings.Builder) jump {
		var written strings.Builder
		inner := s.inner()
		ended := body.run(inner, &written)
		if ended == onward {
			use(s, out, applyAll(inner, written.String(), chain))
		}
		return ended
	}
}

func (p *parser) withStatement() statement {
	var targets []target
	var values []expression
	for !p.sees("%}") {
		if len(targets) > 0 {
			p.expect(",")
		}
		targets = append(targets, p.target())
		p.expect("=")
		values = append(values, p.expression())
	}
	body := p.within(func() statement {
		for _, each := range targets {
			each.declareParameter(p.block)
		}
		return p.bodyThrough("endwith")
	})
	return func(s *scope, out *strings.Builder) jump {
		inner := s.inner()
		for i, each := range targets {
			each.assign(inner, values[i](s))
		}
		return body.run(inner, out)
	}
}
