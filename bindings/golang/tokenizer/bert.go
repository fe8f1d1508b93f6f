package tokenizer

import (
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/norm"
)

// ideographs are those that the tokenizers library sets apart. It leaves out U+2B820 to U+2B91F.
var ideographs = &unicode.RangeTable{
	R16: []unicode.Range16{
		{Lo: 0x3400, Hi: 0x4DBF, Stride: 1}, {Lo: 0x4E00, Hi: 0x9FFF, Stride: 1}, {Lo: 0xF900, Hi: 0xFAFF, Stride: 1},
	},
	R32: []unicode.Range32{
		{Lo: 0x20000, Hi: 0x2A6DF, Stride: 1}, {Lo: 0x2A700, Hi: 0x2B81F, Stride: 1},
		{Lo: 0x2B920, Hi: 0x2CEAF, Stride: 1}, {Lo: 0x2F800, Hi: 0x2FA1F, Stride: 1},
	},
}

func newBertNormalizer(c *component) normalizer {
	stripsAccents := orTrue(c.Lowercase)
	if c.StripAccents != nil {
		stripsAccents = *c.StripAccents
	}
	return infallible(func(text string) string {
		if orTrue(c.CleanText) {
			text = strings.Map(cleaned, text)
		}
		if orTrue(c.HandleChineseChars) {
			text = spaceIdeographs(text)
		}
		if stripsAccents {
			text = strings.Map(unlessAccent, inForm(norm.NFD, text))
		}
		if orTrue(c.Lowercase) {
			text = lowercase(text)
		}
		return text
	})
}

// dropped makes strings.Map leave a character out.
const dropped = -1

func cleaned(r rune) rune {
	switch {
	case r == '\t' || r == '\n' || r == '\r':
		return ' '
	case r == utf8.RuneError || unicode.In(r, unicode.Cc, unicode.Co) || wasIn(unicode.Cf, r):
		return dropped
	case unicode.IsSpace(r):
		return ' '
	}
	return r
}

func unlessAccent(r rune) rune {
	if wasIn(unicode.Mn, r) {
		return dropped
	}
	return r
}

func spaceIdeographs(text string) string {
	var spaced strings.Builder
	for _, r := range text {
		if unicode.Is(ideographs, r) {
			spaced.WriteString(" " + string(r) + " ")
		} else {
			spaced.WriteRune(r)
		}
	}
	return spaced.String()
}

// bertWords cuts at white space, and makes a word of each punctuation mark.
func bertWords(text string, _ bool) (words []string, _ error) {
	for field := range strings.FieldsSeq(text) {
		done := 0
		for at, r := range field {
			if r < utf8.RuneSelf && unicode.IsSymbol(r) || wasIn(unicode.P, r) {
				if done < at {
					words = append(words, field[done:at])
				}
				done = at + utf8.RuneLen(r)
				words = append(words, field[at:done])
			}
		}
		if done < len(field) {
			words = append(words, field[done:])
		}
	}
	return words, nil
}
