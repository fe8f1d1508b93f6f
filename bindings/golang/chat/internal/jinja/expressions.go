package jinja

import "strings"

// The methods here go from the operators that bind loosest to those that bind tightest.

func constant(value any) expression { return func(*scope) any { return value } }

func evaluateAll(s *scope, parts []expression) []any {
	values := make([]any, len(parts))
	for i, part := range parts {
		values[i] = part(s)
	}
	return values
}

// tuple parses one item, or a tuple of them if there is a comma.
func (p *parser) tuple(parseItem func() expression) expression {
	parts := []expression{parseItem()}
	if !p.sees(",") {
		return parts[0]
	}
	for p.skips(",") && !p.sees(")", "}}", "%}") {
		parts = append(parts, parseItem())
	}
	return func(s *scope) any { return s.keep(tuple(evaluateAll(s, parts)...)) }
}

func (p *parser) expression() expression {
	unknown := len(p.block.unknown)
	result := p.or()
	for p.skips("if") {
		chosen, condition, otherwise := result, p.or(), constant(undefined("an if without else is undefined"))
		if p.skips("else") {
			otherwise = p.expression()
		}
		p.block.unknown = p.block.unknown[:unknown]
		result = func(s *scope) any {
			if truth(condition(s)) {
				return chosen(s)
			}
			return otherwise(s)
		}
	}
	return result
}

func (p *parser) or() expression  { return p.shortCircuit("or", true, p.and) }
func (p *parser) and() expression { return p.shortCircuit("and", false, p.not) }

func (p *parser) shortCircuit(word string, decisive bool, parseOperand func() expression) expression {
	result := parseOperand()
	for p.skips(word) {
		left, right := result, parseOperand()
		result = func(s *scope) any {
			if value := left(s); truth(value) == decisive {
				return value
			}
			return right(s)
		}
	}
	return result
}

func (p *parser) not() expression {
	if !p.skips("not") {
		return p.comparison()
	}
	operand := p.not()
	return func(s *scope) any { return !truth(operand(s)) }
}

// comparison parses a chain, as in a < b < c.
func (p *parser) comparison() expression {
	first := p.sum()
	var operators []string
	var operands []expression
	for {
		if p.skips("not", "in") {
			operators = append(operators, "not in")
		} else if p.sees("==", "!=", "<", "<=", ">", ">=", "in") {
			operators = append(operators, p.next().text)
		} else {
			break
		}
		operands = append(operands, p.sum())
	}
	if len(operators) == 0 {
		return first
	}
	return func(s *scope) any {
		left := first(s)
		for i, operator := range operators {
			right := operands[i](s)
			if !s.compare(operator, left, right) {
				return false
			}
			left = right
		}
		return true
	}
}

func (p *parser) sum() expression { return p.binary(p.concatenation, "+", "-") }

func (p *parser) concatenation() expression {
	parts := []expression{p.product()}
	for p.skips("~") {
		parts = append(parts, p.product())
	}
	if len(parts) == 1 {
		return parts[0]
	}
	return func(s *scope) any { return s.keep(join(evaluateAll(s, parts), "", str)) }
}

func join(items []any, separator string, write func(any) string) string {
	var joined strings.Builder
	for i, item := range items {
		if i > 0 {
			joined.WriteString(separator)
		}
		joined.WriteString(write(item))
		allow(joined.Len())
	}
	return joined.String()
}

func (p *parser) product() expression { return p.binary(p.power, "*", "/", "//", "%") }
func (p *parser) power() expression   { return p.binary(p.filtered, "**") }

func (p *parser) binary(parseOperand func() expression, operators ...string) expression {
	result := parseOperand()
	for p.sees(operators...) {
		left, operator := result, p.next().text
		right := parseOperand()
		result = func(s *scope) any { return s.keep(operate(operator, left(s), right(s))) }
	}
	return result
}

// filtered parses a value with its filters and tests. A sign binds tighter than they do.
func (p *parser) filtered() expression {
	subject := p.signed()
	var chain []postfix
	for {
		switch {
		case p.skips("|"):
			chain = append(chain, p.filter())
		case p.skips("is"):
			chain = append(chain, p.test())
		case p.skips("("):
			chain = append(chain, p.call())
		default:
			return followedBy(subject, chain)
		}
	}
}

func (p *parser) signed() expression {
	if !p.sees("-", "+") {
		return p.accessed()
	}
	factor := map[string]int64{"-": -1, "+": 1}[p.next().text]
	operand := p.signed()
	return func(s *scope) any { return arithmetic("*", operand(s), factor) }
}
