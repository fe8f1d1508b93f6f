package jinja

import (
	"slices"
	"strings"
)

// attribute is subject.name, for which an attribute comes before an item.
func attribute(subject any, name string) any {
	if value, ok := ownAttribute(subject, name); ok {
		return value
	}
	if d, ok := subject.(*dict); ok {
		if value, ok := d.values[name]; ok {
			return value
		}
	}
	return undefinedName(name)
}

// item is subject[key], for which an item comes before an attribute.
func (b *budget) item(subject, key any) any {
	b.read(key)
	switch subject := subject.(type) {
	case undefined, markup:
		panic(wrongType(subject, "be subscripted"))
	case *dict:
		if is[*dict](key) || typeName(key) == "list" {
			break
		}
		if value, ok := subject.get(key); ok {
			return value
		}
	case *sequence:
		if at, ok := position(key, len(subject.items)); ok && !subject.isView() {
			return subject.items[at]
		}
	case string:
		b.scan(len(subject))
		if at, ok := position(key, length(subject)); ok {
			return subject[offset(subject, at):offset(subject, at+1)]
		}
	}
	if name, ok := asText(key); ok {
		return attribute(subject, name)
	}
	return undefined("the " + typeName(subject) + " has no such item")
}

func position(key any, length int) (int, bool) {
	if !isInteger(key) {
		return 0, false
	}
	at := int(integer(key))
	if at < 0 {
		at += length
	}
	return at, 0 <= at && at < length
}

// offset returns the byte at which a character starts.
func offset(text string, character int) int {
	for at := range text {
		if character--; character < 0 {
			return at
		}
	}
	return len(text)
}

// mutators are the methods that the sandbox hides.
var mutators = map[string][]string{
	"list": strings.Fields("append clear extend insert pop remove reverse sort"),
	"dict": strings.Fields("clear pop popitem setdefault update"),
}

// lackedMethods exist in Python, so a template finds them defined, but cannot be called here.
var lackedMethods = map[string][]string{
	"dict": {"fromkeys"},
	"str": strings.Fields(`casefold center encode expandtabs format_map isalnum isalpha isascii isdecimal
		isidentifier islower isnumeric isprintable istitle isupper ljust maketrans rjust swapcase translate`),
}

// lackedAttributes are those of numbers, ranges, views, generators and macros.
var lackedAttributes = strings.Fields(`real imag numerator denominator conjugate bit_length bit_count to_bytes
	from_bytes as_integer_ratio is_integer hex fromhex start stop step isdisjoint mapping send throw close`)

func ownAttribute(subject any, name string) (any, bool) {
	switch subject := subject.(type) {
	case nil:
		return nil, false
	case undefined:
		panic(wrongType(subject, "have attributes"))
	case markup:
		if attribute := attribute(string(subject), name); !is[undefined](attribute) {
			panic(wrongType(subject, "run "+name))
		}
	case *namespace:
		value, ok := subject.attributes[name]
		return value, ok
	case *loop:
		return subject.attribute(name)
	case function:
		if slices.Contains([]string{"name", "arguments", "caller", "catch_kwargs", "catch_varargs", "fromkeys"}, name) {
			panic(unsupported("the attribute %s of a function", name))
		}
	case string:
		if method := stringMethods[name]; method != nil {
			return method.of(subject), true
		}
	case *dict:
		if method := dictMethods[name]; method != nil {
			return method.of(subject), true
		}
	case *sequence:
		if method := sequenceMethods[name]; method != nil && !subject.isView() && (name != "copy" || subject.kind == "list") {
			return method.of(subject), true
		}
	}
	switch kind := typeName(subject); {
	case slices.Contains(mutators[kind], name):
		return undefined("a template may not call " + name + " on a " + kind), true
	case slices.Contains(lackedMethods[kind], name):
		return function(func(*budget, arguments) any { panic(unsupported("the method %s", name)) }), true
	case kind != "str" && kind != "dict" && kind != "list" && slices.Contains(lackedAttributes, name):
		panic(unsupported("the attribute %s of a %s", name, kind))
	}
	return nil, false
}

func (b *budget) slice(subject, start, stop, step any) any {
	switch subject := subject.(type) {
	case string:
		b.scan(len(subject))
		if step != nil {
			return string(pick([]rune(subject), start, stop, step))
		}
		from, to := bounds(length(subject), start, stop, 1)
		return subject[offset(subject, from):offset(subject, max(from, to))]
	case *sequence:
		if !subject.isView() {
			return newSequence(subject.kind, pick(subject.items, start, stop, step))
		}
	}
	panic(wrongType(subject, "be sliced"))
}

func pick[T any](items []T, start, stop, step any) (picked []T) {
	stride := 1
	if step != nil {
		stride = int(max(-maxValueBytes, min(integer(step), maxValueBytes)))
	}
	if stride == 0 {
		panic(fault("the step of a slice is zero"))
	}
	from, to := bounds(len(items), start, stop, stride)
	for at := from; stride > 0 && at < to || stride < 0 && at > to; at += stride {
		picked = append(picked, items[at])
	}
	return picked
}

func bounds(length int, start, stop any, stride int) (from, to int) {
	from, to = 0, length
	if stride < 0 {
		from, to = length-1, -1
	}
	lowest, highest := min(from, to), max(from, to)
	clamp := func(bound any, fallback int) int {
		if bound == nil {
			return fallback
		}
		at, _ := position(integer(bound), length)
		return max(lowest, min(at, highest))
	}
	return clamp(start, from), clamp(stop, to)
}

var dictMethods = map[string]builtin[*dict]{
	"copy":  func(_ *budget, d *dict, _ *arguments) any { return d },
	"keys":  func(_ *budget, d *dict, _ *arguments) any { return newSequence("dict_keys", d.keys) },
	"items": func(_ *budget, d *dict, _ *arguments) any { return newSequence("dict_items", d.pairs()) },
	"values": func(_ *budget, d *dict, _ *arguments) any {
		values := make([]any, len(d.keys))
		for i, key := range d.keys {
			values[i] = d.values[key]
		}
		return newSequence("dict_values", values)
	},
	"get": func(b *budget, d *dict, a *arguments) any {
		key, fallback := b.read(a.required("")), a.optional("", nil)
		if value, ok := d.get(key); ok {
			return value
		}
		return fallback
	},
}

var sequenceMethods = map[string]builtin[*sequence]{
	"copy": func(_ *budget, s *sequence, _ *arguments) any { return s },
	"count": func(b *budget, s *sequence, a *arguments) any {
		wanted := a.required("")
		return int64(len(slices.DeleteFunc(b.items(s), func(item any) bool { return !b.equal(item, wanted) })))
	},
	"index": func(b *budget, s *sequence, a *arguments) any {
		wanted := a.required("")
		at := slices.IndexFunc(s.items, func(item any) bool { return b.equal(item, wanted) })
		if at < 0 {
			panic(fault("index got a value that is not in the %s", s.kind))
		}
		return int64(at)
	},
}
