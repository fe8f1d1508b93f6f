package jinja

import (
	"fmt"
	"math"
	"strings"
)

// A value is nil for None, a bool, an int64, a float64, a string, a function, a *loop, a *generator,
// or one of the types below. Only a namespace, a loop and a generator ever change.

// undefined is a missing value. Its text is the error for any use but printing, testing and looping.
type undefined string

func undefinedName(name string) undefined { return undefined("'" + name + "' is undefined") }

// markup is text that the filter safe has marked. Plain text that is added to it gets escaped.
type markup string

var htmlEscaper = strings.NewReplacer("&", "&amp;", "<", "&lt;", ">", "&gt;", "'", "&#39;", `"`, "&#34;")

func escape(value any) markup {
	if marked, ok := value.(markup); ok {
		return marked
	}
	return markup(htmlEscaper.Replace(str(value)))
}

// A sequence is a list, a tuple, a range, or a view of a dict.
type sequence struct {
	// kind is the name of its type in Python.
	kind  string
	items []any
	extent
}

func newSequence(kind string, items []any) *sequence {
	made := &sequence{kind: kind, items: items}
	for _, item := range items {
		made.add(item)
	}
	return made
}

func list(items ...any) *sequence  { return newSequence("list", items) }
func tuple(items ...any) *sequence { return newSequence("tuple", items) }

func (s *sequence) isView() bool        { return strings.HasPrefix(s.kind, "dict_") }
func (s *sequence) isListOrTuple() bool { return s.kind == "list" || s.kind == "tuple" }

// A dict keeps its keys in order. They are strings, whole numbers or None.
type dict struct {
	keys   []any
	values map[any]any
	extent
}

// set is only for a dict that is still being made.
func (d *dict) set(key, value any) {
	if key != hashed(key) {
		panic(unsupported("a %s as a key", typeName(key)))
	}
	if d.values == nil {
		d.values = map[any]any{}
	}
	if _, ok := d.values[key]; !ok {
		d.keys = append(d.keys, key)
	}
	d.values[key] = value
	d.add(value)
	d.bytes += extentOf(key).bytes
}

func (d *dict) get(key any) (any, bool) {
	value, ok := d.values[hashed(key)]
	return value, ok
}

func (d *dict) pairs() []any {
	pairs := make([]any, len(d.keys))
	for i, key := range d.keys {
		pairs[i] = tuple(key, d.values[key])
	}
	return pairs
}

// hashed returns the same Go value for keys that are equal in Python, such as 1, 1.0 and True.
func hashed(key any) any {
	switch key := key.(type) {
	case nil, string, int64:
		return key
	case undefined:
		return undefined("")
	case markup:
		return string(key)
	case bool:
		return integer(key)
	case float64:
		if key == math.Trunc(key) {
			return truncate(key)
		}
		return key
	}
	panic(unsupported("a %s as a key", typeName(key)))
}

// A namespace holds values that outlast a round of a loop.
type namespace struct{ attributes map[string]any }

func (n *namespace) set(name string, value any) {
	if strings.HasPrefix(name, "_") {
		panic(fault("a namespace cannot hold %s, which begins with an underscore", name))
	}
	n.attributes[name] = value
}

func typeName(value any) string {
	switch value := value.(type) {
	case nil:
		return "NoneType"
	case int64:
		return "int"
	case float64:
		return "float"
	case string:
		return "str"
	case *sequence:
		return value.kind
	}
	return strings.TrimPrefix(strings.TrimPrefix(fmt.Sprintf("%T", value), "*"), "jinja.")
}

// wrongType is the fault for a value that cannot do something.
func wrongType(value any, action string) failure {
	switch value := value.(type) {
	case undefined:
		return fault("%s", string(value))
	case markup, *loop:
		return unsupported("having a %s %s", typeName(value), action)
	}
	return fault("a value of type %s cannot %s", typeName(value), action)
}

func is[T any](value any) bool {
	_, ok := value.(T)
	return ok
}

func truth(value any) bool {
	switch value := value.(type) {
	case nil, undefined:
		return false
	case bool, int64, float64:
		return float(value) != 0
	case string, markup:
		return text(value) != ""
	case *sequence:
		return len(value.items) > 0
	case *dict:
		return len(value.keys) > 0
	}
	return true
}

func asText(value any) (string, bool) {
	if marked, ok := value.(markup); ok {
		return string(marked), true
	}
	text, ok := value.(string)
	return text, ok
}

func text(value any) string {
	text, ok := asText(value)
	if !ok {
		panic(wrongType(value, "be used as a string"))
	}
	return text
}

// unmarked is for text that Python would add to other text, which markup would then escape.
func unmarked(value any) string {
	if is[markup](value) {
		panic(wrongType(value, "join other text"))
	}
	return text(value)
}

func mapping(value any) *dict {
	d, ok := value.(*dict)
	if !ok {
		panic(wrongType(value, "be used as a mapping"))
	}
	return d
}

// In Python a bool is a whole number too.
func isInteger(value any) bool { return is[int64](value) || is[bool](value) }
func isNumber(value any) bool  { return isInteger(value) || is[float64](value) }

func integer(value any) int64 {
	switch value := value.(type) {
	case int64:
		return value
	case bool:
		if value {
			return 1
		}
		return 0
	}
	panic(wrongType(value, "be used as a whole number"))
}

func float(value any) float64 {
	if number, ok := value.(float64); ok {
		return number
	}
	return float64(integer(value))
}

func truncate(number float64) int64 {
	if math.Abs(number) >= 1<<63 {
		panic(unsupported("an integer of more than 64 bits"))
	}
	return int64(number)
}
