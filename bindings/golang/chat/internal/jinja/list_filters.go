package jinja

import (
	"slices"
	"strconv"
	"strings"
)

func count(subject any) int64 { return int64(length(subject)) }

func toList(b *budget, subject any, _ *arguments) any { return list(b.items(subject)...) }

func itemsFilter(b *budget, subject any, _ *arguments) any {
	if is[undefined](subject) {
		subject = new(dict)
	}
	return b.generate(subject, b.iterate(b.keep(list(mapping(subject).pairs()...))))
}

func first(b *budget, subject any, _ *arguments) any {
	if item, ok := b.iterate(subject)(); ok {
		return item
	}
	return undefined("an empty sequence has no first or last item")
}

func last(b *budget, subject any, a *arguments) any {
	if is[*generator](subject) {
		panic(wrongType(subject, "be read backwards"))
	}
	return first(b, reversed(b, subject, a), a)
}

func reversed(b *budget, subject any, _ *arguments) any {
	if _, ok := asText(subject); ok {
		return b.slice(subject, nil, nil, int64(-1))
	}
	items := b.items(subject)
	if slices.Reverse(items); is[*generator](subject) {
		return list(items...)
	}
	return b.generate(subject, b.iterate(b.keep(list(items...))))
}

// getter returns what finds the attribute of an item. The path has dots between its steps, and is
// nil for the item itself. The fallback, unless it is nil, stands in for each missing step.
func (b *budget) getter(path, fallback any) func(any) any {
	var steps []any
	if dotted, ok := asText(path); ok {
		b.scan(len(dotted))
		steps = split(dotted, ".", -1)
		for i, step := range steps {
			if index, err := strconv.ParseUint(text(step), 10, 63); err == nil {
				steps[i] = int64(index)
			}
		}
	} else if path != nil {
		steps = []any{path}
	}
	return func(item any) any {
		for _, step := range steps {
			b.scan(itemBytes)
			if item = b.item(item, step); fallback != nil && is[undefined](item) {
				item = fallback
			}
		}
		return item
	}
}

func joinFilter(b *budget, subject any, a *arguments) any {
	separator, get := str(b.read(a.optional("d", ""))), b.getter(a.optional("attribute", nil), nil)
	return join(b.items(subject), separator, func(item any) string { return str(get(item)) })
}

func sum(b *budget, subject any, a *arguments) any {
	get, total := b.getter(a.optional("attribute", nil), nil), a.optional("start", int64(0))
	for _, item := range b.items(subject) {
		// Python refuses to add up text, and its versions add up floats differently.
		if item = get(item); !isInteger(item) && !is[*sequence](item) {
			panic(unsupported("a sum with a %s in it", typeName(item)))
		}
		total = b.keep(operate("+", total, item))
	}
	return total
}

func batch(b *budget, subject any, a *arguments) any {
	size, filler := repeats(itemBytes, a.required("linecount")), a.optional("fill_with", nil)
	if size == 0 {
		panic(unsupported("a batch of no items"))
	}
	var batches []any
	for items := range slices.Chunk(b.items(subject), size) {
		for filler != nil && len(items) < size {
			items = append(items, filler)
		}
		batches = append(batches, list(items...))
	}
	return b.generate(subject, b.iterate(b.keep(list(batches...))))
}

// orNothing is for map and select, which take any false value for an empty sequence.
func (b *budget) orNothing(subject any) iterator {
	if !truth(subject) {
		subject = list()
	}
	return b.iterate(subject)
}

func mapFilter(b *budget, subject any, a *arguments) any {
	var change func(any) any
	if len(a.positional) == 0 {
		change = b.getter(a.required("attribute"), a.optional("default", nil))
	} else {
		name, given := text(a.required("")), a.rest()
		change = func(item any) any { return b.filter(name, item, given) }
	}
	return b.generate(subject, b.orNothing(subject).through(change))
}

func selecting(wanted, byAttribute bool) filter {
	return func(b *budget, subject any, a *arguments) any {
		get, holds := b.getter(nil, nil), truth
		if byAttribute {
			get = b.getter(a.required(""), nil)
		}
		if name, ok := a.take(""); ok {
			given := a.rest()
			holds = func(item any) bool { return b.test(text(name), item, given) }
		}
		return b.generate(subject, b.orNothing(subject).where(func(item any) bool { return holds(get(item)) == wanted }))
	}
}

// sortKey returns what an item is compared by.
func (b *budget) sortKey(caseSensitive bool, path any) func(any) any {
	get := b.getter(path, nil)
	return func(item any) any {
		key := get(item)
		if s, ok := asText(key); ok && !caseSensitive {
			return b.keep(lower(s))
		}
		return key
	}
}

func (b *budget) sortBy(items []any, descending bool, key func(any) any) *sequence {
	keyed := make([][2]any, len(items))
	for i, item := range items {
		keyed[i] = [2]any{key(item), item}
	}
	slices.SortStableFunc(keyed, func(x, y [2]any) int {
		if b.scan(itemBytes); descending {
			x, y = y, x
		}
		return b.order(x[0], y[0])
	})
	for i, pair := range keyed {
		items[i] = pair[1]
	}
	return list(items...)
}

func sorted(b *budget, subject any, a *arguments) any {
	descending, caseSensitive, paths := a.strictFlag("reverse"), a.flag("case_sensitive"), []any{a.optional("attribute", nil)}
	if several, ok := asText(paths[0]); ok && strings.Contains(several, ",") {
		paths = split(several, ",", -1)
	}
	return b.sortBy(b.items(subject), descending, func(item any) any {
		keys := make([]any, len(paths))
		for i, path := range paths {
			keys[i] = b.sortKey(caseSensitive, path)(item)
		}
		return b.keep(list(keys...))
	})
}

func sortedPairs(b *budget, subject any, a *arguments) any {
	caseSensitive, by := a.flag("case_sensitive"), slices.Index([]string{"key", "value"}, text(a.optional("by", "key")))
	if by < 0 {
		panic(fault("dictsort sorts by key or by value"))
	}
	return b.sortBy(mapping(subject).pairs(), a.strictFlag("reverse"), b.sortKey(caseSensitive, int64(by)))
}

func unique(b *budget, subject any, a *arguments) any {
	key, seen := b.sortKey(a.flag("case_sensitive"), a.optional("attribute", nil)), map[any]bool{}
	return b.generate(subject, b.iterate(subject).where(func(item any) bool {
		before := len(seen)
		seen[hashed(key(item))] = true
		b.spend(itemBytes)
		return len(seen) > before
	}))
}

// extreme is min for -1, and max for 1.
func extreme(side int) filter {
	return func(b *budget, subject any, a *arguments) any {
		key := b.sortKey(a.flag("case_sensitive"), a.optional("attribute", nil))
		var best, bestKey any = undefined("an empty sequence has no least or greatest item"), nil
		for i, item := range b.items(subject) {
			if itemKey := key(item); i == 0 || b.order(itemKey, bestKey) == side {
				best, bestKey = item, itemKey
			}
		}
		return best
	}
}
