package jinja

import "time"

var globals = map[string]any{
	"range":     global(numbers),
	"dict":      global(func(b *budget, a *arguments) any { return newDict(b, a) }),
	"namespace": global(newNamespace),
	"joiner":    global(newJoiner),
	"cycler":    global(newCycler),
	"lipsum":    global(func(*budget, *arguments) any { panic(unsupported("lipsum")) }),
	"raise_exception": global(func(_ *budget, a *arguments) any {
		panic(fault("%s", str(a.required("message"))))
	}),
	"strftime_now": global(func(_ *budget, a *arguments) any {
		return strftime(text(a.required("format")), time.Now())
	}),
}

func global(f func(*budget, *arguments) any) function {
	return builtin[any](func(b *budget, _ any, a *arguments) any { return f(b, a) }).of(nil)
}

func numbers(b *budget, a *arguments) any {
	start, stop := int64(0), integer(a.required(""))
	if second, ok := a.take(""); ok {
		start, stop = stop, integer(second)
	}
	step := integer(a.optional("", int64(1)))
	if step == 0 {
		panic(fault("the step of a range is zero"))
	}
	var items []any
	for i := start; step > 0 && i < stop || step < 0 && i > stop; i = integerArithmetic("+", i, step) {
		items = append(items, i)
		limit(len(items), maxRange, "numbers in a range")
	}
	b.step(len(items))
	return newSequence("range", items)
}

func newDict(b *budget, a *arguments) *dict {
	made, source := new(dict), a.optional("", list())
	if is[*dict](source) || is[undefined](source) {
		source = list(mapping(source).pairs()...)
	}
	for _, pair := range b.items(source) {
		parts := b.items(pair)
		if len(parts) != 2 {
			panic(fault("dict got an item that is no pair"))
		}
		made.set(parts[0], parts[1])
	}
	for _, each := range a.named {
		made.set(each.name, each.value)
	}
	a.named = nil
	return made
}

func newNamespace(b *budget, a *arguments) any {
	made, initial := &namespace{map[string]any{}}, newDict(b, a)
	for _, key := range initial.keys {
		made.set(text(key), initial.values[key])
	}
	b.spend(itemBytes * len(initial.keys))
	return made
}

// newCycler returns an object whose next gives the arguments in turn.
func newCycler(_ *budget, a *arguments) any {
	items, at := a.positional, 0
	if a.positional = nil; len(items) == 0 {
		panic(fault("cycler got no items"))
	}
	cycler := &namespace{map[string]any{"items": tuple(items...)}}
	moveTo := func(to int) (left any) {
		left, at = items[at], to%len(items)
		cycler.set("pos", int64(at))
		cycler.set("current", items[at])
		return left
	}
	moveTo(0)
	cycler.set("next", global(func(*budget, *arguments) any { return moveTo(at + 1) }))
	cycler.set("reset", global(func(*budget, *arguments) any { moveTo(0); return nil }))
	return cycler
}

// newJoiner returns a function that gives the separator at each call but the first.
func newJoiner(_ *budget, a *arguments) any {
	separator, next := a.optional("sep", ", "), any("")
	return global(func(*budget, *arguments) (given any) {
		given, next = next, separator
		return given
	})
}
