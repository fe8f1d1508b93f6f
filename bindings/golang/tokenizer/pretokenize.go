package tokenizer

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/dlclark/regexp2/v2"
)

// The look-ahead here and in most Split patterns is beyond package regexp.
const gpt2Pattern = `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`

// A preTokenizer cuts text into the words within which tokens merge.
type preTokenizer func(text string, startsText bool) ([]string, error)

func newPreTokenizer(c *component) (preTokenizer, error) {
	switch c.Type {
	case "Split":
		pattern, err := translatePattern(c.Pattern.Regex)
		if err != nil {
			return nil, fmt.Errorf("its Split %w", err)
		}
		return newSplit(cmp.Or(pattern, regexp2.Escape(c.Pattern.String)), c.Behavior, c.Invert)
	case "BertPreTokenizer":
		return bertWords, nil
	case "WhitespaceSplit":
		return func(text string, _ bool) ([]string, error) { return strings.Fields(text), nil }, nil
	case "Digits":
		if c.IndividualDigits {
			return newSplit(`\p{N}`, "Isolated", false)
		}
		return newSplit(`\p{N}+`, "Isolated", false)
	case "ByteLevel":
		return newByteLevel(c)
	case "Metaspace":
		return newMetaspace(c)
	}
	return nil, unsupported("pre-tokenizer", c.Type)
}

func whole(text string, _ bool) ([]string, error) { return []string{text}, nil }

func newByteLevel(c *component) (_ preTokenizer, err error) {
	split := preTokenizer(whole)
	if orTrue(c.UseRegex) {
		split, err = newSplit(gpt2Pattern, "Isolated", false)
	}
	alphabet := byteAlphabet()
	return func(text string, startsText bool) ([]string, error) {
		if orTrue(c.AddPrefixSpace) && !strings.HasPrefix(text, " ") {
			text = " " + text
		}
		words, err := split(text, startsText)
		for i, word := range words {
			var spelled strings.Builder
			for _, b := range []byte(word) {
				spelled.WriteRune(alphabet[b])
			}
			words[i] = spelled.String()
		}
		return words, err
	}, err
}

// byteAlphabet spells printable Latin-1 bytes as themselves, and the rest from U+0100 up.
func byteAlphabet() (alphabet [256]rune) {
	standIn := rune(0x100)
	for b := range rune(256) {
		if alphabet[b] = b; b <= ' ' || 0x7F <= b && b <= 0xA0 || b == 0xAD {
			alphabet[b] = standIn
			standIn++
		}
	}
	return alphabet
}

func newMetaspace(c *component) (_ preTokenizer, err error) {
	if c.Replacement == "" {
		return nil, unsupported("pre-tokenizer", "Metaspace without a replacement")
	}
	if !slices.Contains([]string{"", "always", "first", "never"}, c.PrependScheme) {
		return nil, unsupported("prepend_scheme", c.PrependScheme)
	}
	split := preTokenizer(whole)
	if orTrue(c.Split) {
		split, err = newSplit(regexp2.Escape(c.Replacement), "MergedWithNext", false)
	}
	return func(text string, startsText bool) ([]string, error) {
		text = strings.ReplaceAll(text, " ", c.Replacement)
		if c.prepends() && (startsText || c.PrependScheme != "first") && !strings.HasPrefix(text, c.Replacement) {
			text = c.Replacement + text
		}
		return split(text, startsText)
	}, err
}

// joinRules say whether a piece joins the one before it, given which of the two are delimiters.
var joinRules = map[string]func(previous, current bool) bool{
	"Isolated":           func(_, _ bool) bool { return false },
	"Removed":            func(_, _ bool) bool { return false },
	"Contiguous":         func(previous, current bool) bool { return previous == current },
	"MergedWithPrevious": func(previous, current bool) bool { return !previous && current },
	"MergedWithNext":     func(previous, current bool) bool { return previous && !current },
}

func newSplit(pattern, behavior string, invert bool) (preTokenizer, error) {
	joins, ok := joinRules[behavior]
	if !ok {
		return nil, unsupported("Split behavior", behavior)
	}
	delimiter, err := compile(pattern)
	if err != nil {
		return nil, fmt.Errorf("its Split %w", err)
	}
	return func(text string, _ bool) ([]string, error) {
		matches, err := delimiter.FindAllStringIndex(text, -1)
		var words []string
		wordStart, done, previous := 0, 0, false
		cut := func(end int, current bool) {
			switch {
			case end == done:
				return
			case current && behavior == "Removed":
			case done > 0 && joins(previous, current):
				words[len(words)-1] = text[wordStart:end]
			default:
				wordStart, words = done, append(words, text[done:end])
			}
			done, previous = end, current
		}
		for _, match := range matches {
			cut(match[0], invert)
			cut(match[1], !invert)
		}
		cut(len(text), invert)
		return words, err
	}, nil
}
