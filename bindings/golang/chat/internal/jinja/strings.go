package jinja

import (
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/cases"
	"golang.org/x/text/language"
)

var stringMethods = map[string]builtin[string]{
	"upper":        plain(upper),
	"lower":        plain(lower),
	"capitalize":   plain(capitalize),
	"title":        plain(titleWords),
	"isspace":      plain(func(s string) bool { return s != "" && strings.TrimFunc(s, IsSpace) == "" }),
	"isdigit":      plain(isDigits),
	"strip":        stripper(strings.TrimFunc),
	"lstrip":       stripper(strings.TrimLeftFunc),
	"rstrip":       stripper(strings.TrimRightFunc),
	"startswith":   affixTest(strings.HasPrefix),
	"endswith":     affixTest(strings.HasSuffix),
	"removeprefix": withText(strings.TrimPrefix),
	"removesuffix": withText(strings.TrimSuffix),
	"count":        withText(func(s, part string) int64 { return int64(strings.Count(s, part)) }),
	"find":         finder(strings.Index, false),
	"rfind":        finder(strings.LastIndex, false),
	"index":        finder(strings.Index, true),
	"rindex":       finder(strings.LastIndex, true),
	"partition":    withText(partition),
	"rpartition": withText(func(s, separator string) *sequence {
		return tuple(mirrored(partition(reverse(s), reverse(separator)).items)...)
	}),
	"split": func(_ *budget, s string, a *arguments) any {
		return list(split(s, a.optional("sep", nil), integer(a.optional("maxsplit", int64(-1))))...)
	},
	"rsplit": func(b *budget, s string, a *arguments) any {
		separator := b.read(a.optional("sep", nil))
		if separator != nil {
			separator = reverse(text(separator))
		}
		return list(mirrored(split(reverse(s), separator, integer(a.optional("maxsplit", int64(-1)))))...)
	},
	"splitlines": func(_ *budget, s string, a *arguments) any { return list(lines(s, a.strictFlag("keepends"))...) },
	"replace": func(_ *budget, s string, a *arguments) any {
		return replace(s, text(a.required("")), text(a.required("")), integer(a.optional("", int64(-1))))
	},
	"join":   func(b *budget, s string, a *arguments) any { return join(b.items(a.required("")), s, text) },
	"format": func(_ *budget, s string, a *arguments) any { return braceFormat(s, a.rest()) },
	"zfill": func(_ *budget, s string, a *arguments) any {
		sign := min(1, len(s)-len(strings.TrimLeft(s, "+-")))
		return s[:sign] + strings.Repeat("0", max(0, repeats(1, a.required(""))-length(s))) + s[sign:]
	},
}

func plain[T any](f func(string) T) builtin[string] {
	return func(_ *budget, s string, _ *arguments) any { return f(s) }
}

func withText[T any](f func(s, argument string) T) builtin[string] {
	return func(b *budget, s string, a *arguments) any { return f(s, text(b.read(a.required("")))) }
}

// Unlike package strings, Python maps ß to SS, and knows the final sigma.
func upper(s string) string { return cases.Upper(language.Und).String(s) }
func lower(s string) string { return cases.Lower(language.Und).String(s) }

func capitalize(s string) string {
	first := s[:offset(s, 1)]
	return cases.Title(language.Und).String(first) + lower(s)[len(lower(first)):]
}

var casedRun = regexp.MustCompile(`[\p{Lu}\p{Ll}\p{Lt}]+`)

func titleWords(s string) string {
	if strings.ContainsFunc(s, func(r rune) bool { return r == 'Σ' || unicode.In(r, unicode.Other_Lowercase, unicode.Other_Uppercase) }) {
		panic(unsupported("the title case of %.40q", s))
	}
	return casedRun.ReplaceAllStringFunc(s, capitalize)
}

func isDigits(s string) bool {
	if strings.ContainsFunc(s, func(r rune) bool { return unicode.Is(unicode.No, r) }) {
		panic(unsupported("isdigit of %.40q", s))
	}
	return s != "" && strings.TrimFunc(s, unicode.IsDigit) == ""
}

func stripper(trim func(string, func(rune) bool) string) builtin[string] {
	return func(b *budget, s string, a *arguments) any { return trim(s, b.stripped(a.optional("", nil))) }
}

// stripped returns a test for the characters to strip, which are white space by default.
func (b *budget) stripped(characters any) func(rune) bool {
	if characters == nil {
		return IsSpace
	}
	set := text(characters)
	return func(r rune) bool {
		b.scan(len(set))
		return strings.ContainsRune(set, r)
	}
}

func affixTest(has func(s, affix string) bool) builtin[string] {
	return func(b *budget, s string, a *arguments) any {
		affixes := a.required("")
		if typeName(affixes) != "tuple" {
			return has(s, text(affixes))
		}
		b.scan(extentOf(affixes).bytes)
		return slices.ContainsFunc(b.items(affixes), func(affix any) bool { return has(s, text(affix)) })
	}
}

func finder(index func(s, part string) int, mustFind bool) builtin[string] {
	return func(_ *budget, s string, a *arguments) any {
		part, start, stop := text(a.required("")), a.optional("", nil), a.optional("", nil)
		from, to := bounds(length(s), start, stop, 1)
		if from <= to && (start == nil || integer(start) <= int64(from)) {
			window := s[offset(s, from):offset(s, to)]
			if at := index(window, part); at >= 0 {
				return int64(from + length(window[:at]))
			}
		}
		if mustFind {
			panic(fault("the text %.40q was not found", part))
		}
		return int64(-1)
	}
}

func partition(s, separator string) *sequence {
	pieces := split(s, separator, 1)
	if len(pieces) == 1 {
		return tuple(s, "", "")
	}
	return tuple(pieces[0], separator, pieces[1])
}

// split cuts at most cuts times, unless that is negative. Without a separator it cuts at white space.
func split(s string, separator any, cuts int64) (pieces []any) {
	if separator != nil && text(separator) == "" {
		panic(fault("the separator is empty"))
	}
	for ; ; cuts-- {
		at, width := -1, 0
		if separator != nil {
			at, width = strings.Index(s, text(separator)), len(text(separator))
		} else if s = strings.TrimLeftFunc(s, IsSpace); s == "" {
			return pieces
		} else {
			at = strings.IndexFunc(s, IsSpace)
		}
		if at < 0 || cuts == 0 {
			return append(pieces, s)
		}
		pieces, s = append(pieces, s[:at]), s[at+width:]
		allow(itemBytes * len(pieces))
	}
}

func reverse(s string) string {
	characters := []rune(s)
	slices.Reverse(characters)
	return string(characters)
}

// mirrored turns the pieces of a reversed text into those of the text.
func mirrored(pieces []any) []any {
	slices.Reverse(pieces)
	for i, piece := range pieces {
		pieces[i] = reverse(text(piece))
	}
	return pieces
}

func lines(s string, keepEnds bool) (pieces []any) {
	for s != "" {
		end := strings.IndexAny(s, "\n\r\v\f\x1c\x1d\x1e\u0085\u2028\u2029")
		if end < 0 {
			return append(pieces, s)
		}
		_, width := utf8.DecodeRuneInString(s[end:])
		if strings.HasPrefix(s[end:], "\r\n") {
			width++
		}
		if keepEnds {
			end, width = end+width, 0
		}
		pieces, s = append(pieces, s[:end]), s[end+width:]
		allow(itemBytes * len(pieces))
	}
	return pieces
}

func replace(s, old, with string, most int64) string {
	count := int64(strings.Count(s, old))
	if most >= 0 {
		count = min(count, most)
	}
	allow(len(s) + int(count)*(len(with)-len(old)))
	return strings.Replace(s, old, with, int(count))
}
