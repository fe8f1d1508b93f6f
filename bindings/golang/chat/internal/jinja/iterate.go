package jinja

import "unicode/utf8"

// An iterator gives one item at each call, and then false for ever.
type iterator func() (any, bool)

// A generator is what filters such as map and select return. As in Python it is lazy, is used up
// by reading, has no length, and is true even if it is empty.
type generator struct {
	next iterator
	// levels counts the generators that it reads through.
	levels int
}

func (b *budget) generate(source any, next iterator) *generator {
	return &generator{b.guarded(next), extentOf(source).levels + 1}
}

// guarded is for an iterator that runs the template's code. Through a namespace, that code can read
// the same iterator or a long chain of others, which would overflow the stack.
func (b *budget) guarded(next iterator) iterator {
	isRunning := false
	return func() (any, bool) {
		if isRunning {
			panic(fault("a loop or a filter reads itself"))
		}
		isRunning, b.reads = true, b.reads+1
		limit(b.reads, maxDepth, "levels in a value")
		item, ok := next()
		isRunning, b.reads = false, b.reads-1
		return item, ok
	}
}

func (b *budget) iterate(value any) iterator {
	var items []any
	switch value := value.(type) {
	case *generator:
		return value.next
	case string, markup:
		return b.characters(text(value))
	case *sequence:
		items = value.items
	case *dict:
		items = value.keys
	case undefined:
	default:
		panic(wrongType(value, "be looped over"))
	}
	return func() (item any, ok bool) {
		if ok = len(items) > 0; ok {
			b.scan(itemBytes)
			item, items = items[0], items[1:]
		}
		return item, ok
	}
}

func (b *budget) characters(text string) iterator {
	return func() (any, bool) {
		b.scan(itemBytes)
		_, size := utf8.DecodeRuneInString(text)
		first := text[:size]
		text = text[size:]
		return first, size > 0
	}
}

// items returns a new slice of all that a loop over value would see.
func (b *budget) items(value any) (items []any) {
	next := b.iterate(value)
	for item, ok := next(); ok; item, ok = next() {
		items = append(items, item)
		allow(itemBytes * len(items))
	}
	return items
}

func (next iterator) where(keeps func(any) bool) iterator {
	return func() (any, bool) {
		for {
			if item, ok := next(); !ok || keeps(item) {
				return item, ok
			}
		}
	}
}

func (next iterator) through(change func(any) any) iterator {
	return func() (any, bool) {
		item, ok := next()
		if ok {
			item = change(item)
		}
		return item, ok
	}
}

func length(value any) int {
	switch value := value.(type) {
	case undefined:
		return 0
	case string, markup:
		return utf8.RuneCountInString(text(value))
	case *sequence:
		return len(value.items)
	case *dict:
		return len(value.keys)
	}
	panic(wrongType(value, "be measured"))
}
