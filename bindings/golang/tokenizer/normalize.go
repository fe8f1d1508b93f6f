package tokenizer

import (
	"fmt"
	"strings"
	"unicode"

	"golang.org/x/text/unicode/norm"
)

// A normalizer rewrites a text, which is not empty, before it is cut into words.
type normalizer func(text string) (string, error)

func infallible(rewrite func(string) string) normalizer {
	return func(text string) (string, error) { return rewrite(text), nil }
}

var forms = map[string]norm.Form{"NFC": norm.NFC, "NFD": norm.NFD, "NFKC": norm.NFKC, "NFKD": norm.NFKD}

func newNormalizer(c *component) (normalizer, error) {
	if form, ok := forms[c.Type]; ok {
		return infallible(func(text string) string { return inForm(form, text) }), nil
	}
	switch c.Type {
	case "BertNormalizer":
		return newBertNormalizer(c), nil
	case "Precompiled":
		return newPrecompiled(c.Charsmap)
	case "Lowercase":
		return infallible(lowercase), nil
	case "Prepend":
		return infallible(func(text string) string { return c.Prepend + text }), nil
	case "Strip":
		return infallible(c.strip), nil
	case "Replace":
		return newReplace(c)
	}
	return nil, unsupported("normalizer", c.Type)
}

func (c *component) strip(text string) string {
	if c.StripLeft {
		text = strings.TrimLeftFunc(text, unicode.IsSpace)
	}
	if c.StripRight {
		text = strings.TrimRightFunc(text, unicode.IsSpace)
	}
	return text
}

func newReplace(c *component) (normalizer, error) {
	if c.Pattern.String != "" {
		return infallible(strings.NewReplacer(c.Pattern.String, c.Content).Replace), nil
	}
	if c.Pattern.Regex == "" {
		return nil, unsupported("normalizer", "Replace without a pattern")
	}
	translated, err := translatePattern(c.Pattern.Regex)
	if err != nil {
		return nil, fmt.Errorf("its Replace %w", err)
	}
	pattern, err := compile(translated)
	if err != nil {
		return nil, fmt.Errorf("its Replace %w", err)
	}
	return func(text string) (string, error) {
		matches, err := pattern.FindAllStringIndex(text, -1)
		var replaced strings.Builder
		done := 0
		for _, match := range matches {
			replaced.WriteString(text[done:match[0]] + c.Content)
			done = match[1]
		}
		return replaced.String() + text[done:], err
	}, nil
}

func (t *Tokenizer) normalize(text string) (_ string, err error) {
	for _, step := range t.normalizers {
		if text == "" || err != nil {
			break
		}
		text, err = step(text)
	}
	return text, err
}
