package jinja

import "slices"

// A function is anything that a template can call.
type function func(*budget, arguments) any

func call(b *budget, callee any, a arguments) any {
	f, ok := callee.(function)
	if !ok {
		panic(wrongType(callee, "be called"))
	}
	return f(b, a)
}

// arguments are those of one call. The callee takes them in the order of its parameters, and then
// calls finish.
type arguments struct {
	positional []any
	named      []namedArgument
}

type namedArgument struct {
	name  string
	value any
}

func (a *arguments) name(name string, value any) {
	if _, ok := a.takeNamed(name); ok {
		panic(fault("the argument %s is given twice", name))
	}
	a.named = append(a.named, namedArgument{name, value})
}

func (a *arguments) takeNamed(name string) (any, bool) {
	for i, each := range a.named {
		if each.name == name {
			a.named = slices.Concat(a.named[:i], a.named[i+1:]) // map uses its arguments again.
			return each.value, true
		}
	}
	return undefinedName(name), false
}

// take returns the next argument. The name is empty if it can only be given by position.
func (a *arguments) take(name string) (value any, ok bool) {
	if len(a.positional) == 0 {
		return a.takeNamed(name)
	}
	value, a.positional = a.positional[0], a.positional[1:]
	return value, true
}

func (a *arguments) required(name string) any {
	value, ok := a.take(name)
	if !ok {
		panic(fault("a call lacks its argument %s", name))
	}
	return value
}

func (a *arguments) optional(name string, fallback any) any {
	if value, ok := a.take(name); ok {
		return value
	}
	return fallback
}

func (a *arguments) flag(name string) bool { return truth(a.optional(name, false)) }

// strictFlag is for the flags that only some versions of Python take any value for.
func (a *arguments) strictFlag(name string) bool {
	value := a.optional(name, false)
	if !isInteger(value) {
		panic(unsupported("a %s as %s", typeName(value), name))
	}
	return truth(value)
}

// rest takes all that are left.
func (a *arguments) rest() (rest arguments) {
	rest, *a = *a, arguments{}
	return rest
}

func (a *arguments) keywords() *dict {
	keywords := new(dict)
	for _, each := range a.named {
		keywords.set(each.name, each.value)
	}
	return keywords
}

func (a *arguments) finish() {
	if len(a.named) > 0 {
		panic(unsupported("the argument %s of a call", a.named[0].name))
	}
	if len(a.positional) > 0 {
		panic(unsupported("a call with %d arguments too many", len(a.positional)))
	}
}

// A builtin is a filter, a test or a method. It takes the arguments that it knows.
type builtin[Subject any] func(b *budget, subject Subject, a *arguments) any

func (f builtin[Subject]) apply(b *budget, subject Subject, a arguments) any {
	if text, ok := asText(subject); ok {
		b.scan(len(text))
	}
	result := f(b, subject, &a)
	a.finish()
	return b.keep(result)
}

func (f builtin[Subject]) of(subject Subject) function {
	return func(b *budget, a arguments) any { return f.apply(b, subject, a) }
}

// arguments parses what follows the opening bracket of a call.
func (p *parser) arguments() func(*scope) arguments {
	var adders []func(*scope, *arguments)
	anyNamed := false
	p.until(")", func() {
		name, stars := p.peek(), ""
		isNamed := name.kind == nameToken && p.skips(name.text, "=")
		if !isNamed && p.sees("*", "**") {
			stars = p.next().text
		}
		if anyNamed && !isNamed && stars == "" {
			panic(p.unexpected("a named argument"))
		}
		anyNamed = anyNamed || isNamed || stars != ""
		value := p.expression()
		adders = append(adders, func(s *scope, a *arguments) {
			switch given := value(s); {
			case isNamed:
				a.name(name.text, given)
			case stars == "*":
				a.positional = append(a.positional, s.items(given)...)
			case stars == "**":
				keywords := mapping(given)
				for _, key := range keywords.keys {
					s.scan(itemBytes * len(a.named))
					a.name(text(key), keywords.values[key])
				}
			default:
				a.positional = append(a.positional, given)
			}
		})
	})
	return func(s *scope) (a arguments) {
		for _, add := range adders {
			add(s, &a)
		}
		return a
	}
}
