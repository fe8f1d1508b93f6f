package jinja

import (
	"math"
	"regexp"
	"strconv"
	"strings"
	"unicode"
)

func (b *budget) filter(name string, subject any, a arguments) any {
	if filters[name] == nil {
		panic(unsupported("the filter %s", name))
	}
	return filters[name].apply(b, subject, a)
}

type filter = builtin[any]

var filters map[string]filter

// The table is filled here because map, which is in it, also reads it.
func init() {
	filters = map[string]filter{
		"default": withDefault, "d": withDefault,
		"tojson": toJSON,

		"string":     onText(func(s string) string { return s }),
		"upper":      onText(upper),
		"lower":      onText(lower),
		"capitalize": onText(capitalize),
		"title":      simple(titleFilter),
		"safe":       simple(func(v any) markup { return markup(str(v)) }),
		"escape":     simple(escape), "e": simple(escape),
		"trim": trim, "replace": replaceFilter, "indent": indent, "format": formatFilter,
		"wordcount": wordCount,

		"int": toInteger, "float": toFloat, "abs": simple(absolute), "round": round,

		"length": simple(count), "count": simple(count),
		"list": toList, "items": itemsFilter, "first": first, "last": last, "reverse": reversed,
		"join": joinFilter, "sum": sum, "batch": batch, "map": mapFilter,
		"select": selecting(true, false), "reject": selecting(false, false),
		"selectattr": selecting(true, true), "rejectattr": selecting(false, true),
		"sort": sorted, "dictsort": sortedPairs, "unique": unique, "min": extreme(-1), "max": extreme(1),
	}
}

func simple[T any](f func(any) T) filter {
	return func(_ *budget, subject any, _ *arguments) any { return f(subject) }
}

// onText is for the filters that turn their subject into text first, and leave markup marked.
func onText(change func(string) string) filter {
	return simple(func(subject any) any {
		if is[markup](subject) {
			return markup(change(text(subject)))
		}
		return change(str(subject))
	})
}

func withDefault(_ *budget, subject any, a *arguments) any {
	fallback, ifFalse := a.optional("default_value", ""), a.flag("boolean")
	if is[undefined](subject) || ifFalse && !truth(subject) {
		return fallback
	}
	return subject
}

func trim(b *budget, subject any, a *arguments) any {
	strips := b.stripped(a.optional("chars", nil))
	return onText(func(s string) string { return strings.TrimFunc(s, strips) })(b, subject, a)
}

func replaceFilter(b *budget, subject any, a *arguments) any {
	old, with, most := str(b.read(a.required("old"))), str(b.read(a.required("new"))), a.optional("count", nil)
	if most == nil {
		most = int64(-1)
	}
	return replace(str(b.read(subject)), old, with, integer(most))
}

var titledWord = regexp.MustCompile(`[^-({\[<\t-\r\x1c-\x1f\x85\pZ]+`)

// titleFilter, unlike the method, starts no word after an apostrophe or a digit.
func titleFilter(subject any) string {
	return titledWord.ReplaceAllStringFunc(str(subject), func(word string) string {
		return upper(word[:offset(word, 1)]) + lower(word[offset(word, 1):])
	})
}

func wordCount(b *budget, subject any, _ *arguments) any {
	var words int64
	for range strings.FieldsFuncSeq(str(b.read(subject)), func(r rune) bool { return r != '_' && !unicode.In(r, unicode.L, unicode.N) }) {
		words++
	}
	return words
}

func indent(_ *budget, subject any, a *arguments) any {
	width, indentsFirst, indentsBlank := a.optional("width", int64(4)), a.flag("first"), a.flag("blank")
	if !is[string](subject) {
		panic(wrongType(subject, "be indented"))
	}
	margin, isFirst := indentation(width), true
	return join(lines(text(subject)+"\n", false), "\n", func(line any) string {
		indents := isFirst && indentsFirst || !isFirst && (indentsBlank || line != "")
		if isFirst = false; indents {
			return margin + text(line)
		}
		return text(line)
	})
}

// indentation takes a string, or a number of spaces.
func indentation(width any) string {
	if margin, ok := width.(string); ok {
		return margin
	}
	return strings.Repeat(" ", repeats(1, width))
}

func formatFilter(_ *budget, subject any, a *arguments) any {
	values := tuple(a.positional...)
	if a.positional = nil; is[markup](subject) {
		panic(wrongType(subject, "be a format"))
	}
	return percentFormat(str(subject), values)
}

var (
	wholeNumber   = regexp.MustCompile(`^[-+]?` + digits + `$`)
	decimalNumber = regexp.MustCompile(`^[-+]?(?:` + digits + `(?:\.(?:` + digits + `)?)?|\.` + digits + `)(?:[eE][-+]?` + digits + `)?$`)
	// Python also reads the digits of other scripts, and numbers that are not finite.
	unusualNumber = regexp.MustCompile(`(?i)^[-+]?(?:inf|infinity|nan|[\p{Nd}_.e+-]*[^\P{Nd}0-9][\p{Nd}_.e+-]*)$`)
)

// asFloat is Python's float, with false where that raises a TypeError or a ValueError.
func asFloat(value any) (float64, bool) {
	if isNumber(value) || is[undefined](value) {
		return float(value), true
	}
	s, _ := asText(value)
	if s = strings.TrimSpace(s); !decimalNumber.MatchString(s) && !unusualNumber.MatchString(s) {
		return 0, false
	}
	number, err := strconv.ParseFloat(strings.ReplaceAll(s, "_", ""), 64)
	if err != nil || !decimalNumber.MatchString(s) {
		panic(unsupported("the number %.40q", s))
	}
	return number, true
}

func toFloat(_ *budget, subject any, a *arguments) any {
	fallback := a.optional("default", 0.0)
	if number, ok := asFloat(subject); ok {
		return number
	}
	return fallback
}

func toInteger(_ *budget, subject any, a *arguments) any {
	fallback := a.optional("default", int64(0))
	if isInteger(subject) {
		return integer(subject)
	}
	if s, _ := asText(subject); wholeNumber.MatchString(strings.TrimSpace(s)) {
		if number, err := strconv.ParseInt(strings.ReplaceAll(strings.TrimSpace(s), "_", ""), 10, 64); err == nil {
			return number
		}
	}
	if number, ok := asFloat(subject); ok {
		return truncate(number)
	}
	return fallback
}

func absolute(subject any) any {
	if isInteger(subject) {
		return max(integer(subject), integerArithmetic("-", 0, integer(subject)))
	}
	return math.Abs(float(subject))
}

func round(_ *budget, subject any, a *arguments) any {
	places, method := integer(a.optional("precision", int64(0))), a.optional("method", "common")
	if method != "common" || places < 0 || places > 100 {
		panic(unsupported("rounding to %d places by the method %s", places, str(method)))
	}
	if isInteger(subject) {
		return integer(subject)
	}
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(float(subject), 'f', int(places), 64), 64)
	return rounded
}
