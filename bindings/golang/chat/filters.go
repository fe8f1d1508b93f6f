package chat

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"

	"github.com/ardanlabs/jinja"
)

// A notation writes values as Python's json.dumps does, or as its repr.
type notation struct {
	repr, ascii, sortKeys bool
	comma, colon          string
	// newline and indent are both empty if everything goes on one line.
	newline, indent string
}

type filter = func(args []jinja.Value, keywords map[string]jinja.Value) (jinja.Value, error)

// measured checks a filter's subject first, since writing a list that holds itself would overflow the
// stack, which no program survives.
func measured(write filter) filter {
	return func(args []jinja.Value, keywords map[string]jinja.Value) (jinja.Value, error) {
		b := new(budget)
		if b.size(args[0], 0); b.err != nil {
			return jinja.None(), b.err
		}
		return write(args, keywords)
	}
}

// toJSONFilter is transformers' tojson: keys stay in order, and nothing is escaped for HTML.
func toJSONFilter(args []jinja.Value, keywords map[string]jinja.Value) (jinja.Value, error) {
	option := func(position int, name string) jinja.Value {
		if position < len(args) {
			return args[position]
		}
		if value, ok := keywords[name]; ok {
			return value
		}
		return jinja.None()
	}
	if args[0].IsUndefined() {
		return args[0], errors.New("tojson got an undefined value")
	}
	n := notation{ascii: option(1, "ensure_ascii").IsTruthy(), sortKeys: option(4, "sort_keys").IsTruthy(), comma: ", ", colon: ": "}
	if indent := option(2, "indent"); indent.IsInt() {
		if b := new(budget); !b.limit(int(indent.AsInt()), maxIndent, "spaces of indent") {
			return args[0], b.err
		}
		n.comma, n.newline, n.indent = ",", "\n", strings.Repeat(" ", max(0, int(indent.AsInt())))
	} else if indent.IsString() {
		if b := new(budget); !b.limit(len(indent.AsString()), maxIndent, "spaces of indent") {
			return args[0], b.err
		}
		n.comma, n.newline, n.indent = ",", "\n", indent.AsString()
	}
	if separators := option(3, "separators"); separators.IsList() {
		n.comma, n.colon = separators.AsList().Get(0).AsString(), separators.AsList().Get(1).AsString()
	}
	return jinja.NewString(n.write(args[0])), nil
}

func stringFilter(args []jinja.Value, _ map[string]jinja.Value) (jinja.Value, error) {
	return jinja.NewString(str(args[0])), nil
}

func trimFilter(args []jinja.Value, _ map[string]jinja.Value) (jinja.Value, error) {
	if len(args) > 1 && args[1].IsString() {
		return jinja.NewString(strings.Trim(str(args[0]), args[1].AsString())), nil
	}
	// Python also counts the four separator controls as space.
	isSpace := func(r rune) bool { return unicode.IsSpace(r) || 0x1C <= r && r <= 0x1F }
	return jinja.NewString(strings.TrimFunc(str(args[0]), isSpace)), nil
}

// str writes a value as Python's str does.
func str(value jinja.Value) string {
	switch {
	case value.IsUndefined():
		return ""
	case value.IsString():
		return value.AsString()
	}
	return notation{repr: true, comma: ", ", colon: ": "}.write(value)
}

func (n notation) write(value jinja.Value) string {
	inner := n
	inner.newline += n.indent
	var items []string
	brackets := "[]"
	switch {
	case value.IsList():
		for _, item := range value.AsList().Items {
			items = append(items, inner.write(item))
		}
	case value.IsDict():
		brackets = "{}"
		keys := value.AsDict().OrderedKeys()
		if n.sortKeys {
			slices.Sort(keys)
		}
		for _, key := range keys {
			items = append(items, n.quote(key)+n.colon+inner.write(value.AsDict().Data[key]))
		}
	default:
		return n.scalar(value)
	}
	if len(items) == 0 {
		return brackets
	}
	return brackets[:1] + inner.newline + strings.Join(items, n.comma+inner.newline) + n.newline + brackets[1:]
}

func (n notation) scalar(value jinja.Value) string {
	switch {
	case value.IsString():
		return n.quote(value.AsString())
	case value.IsFloat():
		number := value.AsFloat()
		if size := math.Abs(number); size != 0 && (size < 1e-4 || size >= 1e16) {
			return strconv.FormatFloat(number, 'e', -1, 64)
		} else if number == math.Trunc(number) {
			return strconv.FormatFloat(number, 'f', 1, 64)
		}
		return strconv.FormatFloat(number, 'f', -1, 64)
	case n.repr:
		return value.String()
	case value.IsBool() || value.IsInt():
		return strings.ToLower(value.String())
	}
	return "null"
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
