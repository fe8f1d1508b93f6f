package tokenizer

import (
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
	"golang.org/x/text/unicode/rangetable"
)

// The tokenizers library takes its categories from Unicode 8, its normal forms from Unicode 9, and
// its lower case from Unicode 17. This file gives the same answers from Go's tables.

var unicode8, unicode9 = rangetable.Assigned("8.0.0"), rangetable.Assigned("9.0.0")

// recategorized holds the category in Unicode 8 of the characters that have since moved.
var recategorized = map[rune]*unicode.RangeTable{
	0x166D: unicode.P, 0x111C9: unicode.P,
	0x1734: unicode.Mn, 0x1171E: unicode.Mn,
	0x1885: unicode.L, 0x1886: unicode.L, 0xA9BD: unicode.Mc,
}

// wasIn reports whether Unicode 8 had a character in a category.
func wasIn(category *unicode.RangeTable, r rune) bool {
	if old, ok := recategorized[r]; ok {
		return old == category
	}
	return unicode.Is(category, r) && unicode.Is(unicode8, r)
}

// inForm passes over the characters that are newer than Unicode 9.
func inForm(form norm.Form, text string) string {
	var normalized strings.Builder
	done := 0
	for at, r := range text {
		if r >= utf8.RuneSelf && !unicode.Is(unicode9, r) {
			normalized.WriteString(form.String(text[done:at]))
			normalized.WriteRune(r)
			done = at + utf8.RuneLen(r)
		}
	}
	return normalized.String() + form.String(text[done:])
}

// newCapitals holds the capital letters of Unicode 16 and 17, which older releases of Go lack.
var newCapitals = []struct{ first, last, lower rune }{
	{0x1C89, 0x1C89, 0x1C8A}, {0xA7CB, 0xA7CB, 0x264}, {0xA7CC, 0xA7CC, 0xA7CD}, {0xA7CE, 0xA7CE, 0xA7CF},
	{0xA7D2, 0xA7D2, 0xA7D3}, {0xA7D4, 0xA7D4, 0xA7D5}, {0xA7DA, 0xA7DA, 0xA7DB}, {0xA7DC, 0xA7DC, 0x19B},
	{0x10D50, 0x10D65, 0x10D70}, {0x16EA0, 0x16EB8, 0x16EBB},
}

func lowercase(text string) string {
	// İ is the one letter whose lower case has two characters.
	return strings.Map(toLower, strings.ReplaceAll(text, "İ", "i\u0307"))
}

func toLower(r rune) rune {
	for _, capitals := range newCapitals {
		if r < capitals.first {
			break
		}
		if r <= capitals.last {
			return capitals.lower + r - capitals.first
		}
	}
	return unicode.ToLower(r)
}
