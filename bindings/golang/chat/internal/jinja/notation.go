package jinja

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
)

// A notation writes values as Python's json.dumps does, or as its repr.
type notation struct {
	repr, ascii bool
	// keyOrder is nil if keys stay as they are.
	keyOrder     func(x, y any) int
	comma, colon string
	// newline and indent are both empty if everything goes on one line.
	newline, indent string
}

// toJSON is transformers' tojson: keys stay in order, and nothing is escaped for HTML.
func toJSON(b *budget, subject any, a *arguments) any {
	n := notation{ascii: a.flag("ensure_ascii"), comma: ", ", colon: ": "}
	if width := a.optional("indent", nil); width != nil {
		n.comma, n.newline, n.indent = ",", "\n", indentation(width)
		limit(len(n.indent), maxIndent, "spaces of indent")
	}
	if given := a.optional("separators", nil); given != nil {
		separators := b.items(given)
		if len(separators) != 2 {
			panic(fault("tojson takes two separators"))
		}
		n.comma, n.colon = unmarked(separators[0]), unmarked(separators[1])
	}
	if a.flag("sort_keys") {
		n.keyOrder = b.order
	}
	return n.write(subject)
}

// str writes a value as Python's str does.
func str(value any) string {
	if s, ok := asText(value); ok || is[undefined](value) {
		return s
	}
	return repr(value)
}

func repr(value any) string { return notation{repr: true, comma: ", ", colon: ": "}.write(value) }

func (n notation) write(value any) string {
	inner := n
	inner.newline += n.indent
	enclose := func(open string, items []any, write func(any) string, close string) string {
		if len(items) == 0 {
			return open + close
		}
		return open + inner.newline + join(items, n.comma+inner.newline, write) + n.newline + close
	}
	switch value := value.(type) {
	case *dict:
		keys := value.keys
		if n.keyOrder != nil {
			keys = slices.SortedFunc(slices.Values(keys), n.keyOrder)
		}
		return enclose("{", keys, func(key any) string { return n.key(key) + n.colon + inner.write(value.values[key]) }, "}")
	case *sequence:
		switch {
		case n.repr && value.kind == "tuple" && len(value.items) == 1:
			return enclose("(", value.items, inner.write, ",)")
		case n.repr && value.kind == "tuple":
			return enclose("(", value.items, inner.write, ")")
		case n.repr && value.isView():
			return enclose(value.kind+"([", value.items, inner.write, "])")
		case value.isListOrTuple():
			return enclose("[", value.items, inner.write, "]")
		}
	}
	return n.scalar(value)
}

func (n notation) key(key any) string {
	if n.repr || is[string](key) {
		return n.scalar(key)
	}
	return n.quote(n.scalar(key))
}

func (n notation) scalar(value any) string {
	switch value := value.(type) {
	case nil, bool:
		if n.repr {
			return map[any]string{nil: "None", true: "True", false: "False"}[value]
		}
		return map[any]string{nil: "null", true: "true", false: "false"}[value]
	case string:
		return n.quote(value)
	case int64:
		return strconv.FormatInt(value, 10)
	case float64:
		if size := math.Abs(value); size != 0 && (size < 1e-4 || size >= 1e16) {
			return strconv.FormatFloat(value, 'e', -1, 64)
		} else if value == math.Trunc(value) {
			return strconv.FormatFloat(value, 'f', 1, 64)
		}
		return strconv.FormatFloat(value, 'f', -1, 64)
	case markup:
		if n.repr {
			return "Markup(" + n.quote(string(value)) + ")"
		}
		return n.quote(string(value))
	}
	if !n.repr {
		panic(wrongType(value, "be written as JSON"))
	}
	if !is[undefined](value) {
		panic(unsupported("the text of a %s", typeName(value)))
	}
	return "Undefined"
}

func (n notation) quote(text string) string {
	mark, controls := '"', "\n\r\t\b\f"
	if n.repr {
		if controls = controls[:3]; !strings.Contains(text, "'") || strings.Contains(text, `"`) {
			mark = '\''
		}
	}
	var quoted strings.Builder
	for _, r := range text {
		switch control := strings.IndexRune(controls, r); {
		case r == mark || r == '\\':
			quoted.WriteString(`\` + string(r))
		case control >= 0:
			quoted.WriteString(`\` + "nrtbf"[control:control+1])
		case n.repr && !unicode.IsPrint(r) && r <= 0xFF:
			fmt.Fprintf(&quoted, `\x%02x`, r)
		case n.repr && !unicode.IsPrint(r):
			quoted.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		case r < ' ' || n.ascii && r > '~':
			for _, unit := range utf16.AppendRune(nil, r) {
				fmt.Fprintf(&quoted, `\u%04x`, unit)
			}
		default:
			quoted.WriteRune(r)
		}
	}
	return string(mark) + quoted.String() + string(mark)
}
