package tokenizer

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/text/unicode/norm"
)

// spec is tokenizer.json. Its padding and truncation are ignored on purpose.
type spec struct {
	AddedTokens   []*addedToken `json:"added_tokens"`
	PreTokenizer  *component    `json:"pre_tokenizer"`
	PostProcessor *component    `json:"post_processor"`
	Normalizer    *component
	Decoder       *component
	Model         modelSpec
}

// A component has the fields of every normalizer, pre-tokenizer, post-processor and decoder.
type component struct {
	Type                                             string
	Normalizers, PreTokenizers, Processors, Decoders []*component

	Pattern                                 struct{ String, Regex string }
	Content, Prepend, Replacement, Behavior string
	Start, Stop                             int
	Invert                                  bool
	Split                                   *bool
	AddPrefixSpace                          *bool  `json:"add_prefix_space"`
	UseRegex                                *bool  `json:"use_regex"`
	IndividualDigits                        bool   `json:"individual_digits"`
	PrependScheme                           string `json:"prepend_scheme"`

	Single        []struct{ SpecialToken, Sequence *struct{ ID string } }
	SpecialTokens map[string]struct{ IDs []uint32 } `json:"special_tokens"`
}

// steps flattens sequences.
func (c *component) steps() (steps []*component) {
	if c == nil {
		return nil
	}
	if c.Type != "Sequence" {
		return []*component{c}
	}
	for _, inner := range slices.Concat(c.Normalizers, c.PreTokenizers, c.Processors, c.Decoders) {
		steps = append(steps, inner.steps()...)
	}
	return steps
}

// prepends reports whether a Metaspace marks a text's first word.
func (c *component) prepends() bool { return c.PrependScheme != "never" && orTrue(c.AddPrefixSpace) }

func orTrue(flag *bool) bool { return flag == nil || *flag }

func unsupported(kind, name string) error {
	return fmt.Errorf("its %s %q is not supported: %w", kind, name, errors.ErrUnsupported)
}

func (s *spec) build(side *sideFiles) (t *Tokenizer, err error) {
	side.adjustSteps(s)
	t = &Tokenizer{specialIDs: map[uint32]bool{}, addedIDs: map[string]uint32{}}
	if t.model, err = newBPE(&s.Model); err != nil {
		return nil, err
	}
	if t.normalizers, err = buildSteps(s.Normalizer, newNormalizer); err != nil {
		return nil, err
	}
	if t.preTokenizers, err = buildSteps(s.PreTokenizer, newPreTokenizer); err != nil {
		return nil, err
	}
	for _, step := range s.PostProcessor.steps() {
		if err := t.addPostProcessor(step); err != nil {
			return nil, err
		}
	}
	if slices.Contains(s.AddedTokens, nil) {
		return nil, errors.New("an added token is null")
	}
	added, err := side.addedTokens(s.AddedTokens, t.model.vocab)
	if err != nil {
		return nil, err
	}
	for _, token := range added {
		t.addToken(token, side.config["split_special_tokens"] == true)
	}
	return t, t.spellTokens(s.Decoder, added)
}

func buildSteps[T any](c *component, build func(*component) (T, error)) (built []T, err error) {
	for _, step := range c.steps() {
		one, err := build(step)
		if err != nil {
			return nil, err
		}
		built = append(built, one)
	}
	return built, nil
}

func (t *Tokenizer) addToken(token *addedToken, splitsSpecial bool) {
	t.addedIDs[token.Content] = token.ID
	switch {
	case token.Special && splitsSpecial: // Its text is encoded as ordinary characters.
	case token.Normalized:
		t.normalizedAdded.add(t.pattern(token), token)
	default:
		t.rawAdded.add(token.Content, token)
	}
	if token.Special {
		t.specials.add(token.Content, token)
		t.specialIDs[token.ID] = true
	}
}

// pattern is the text that an added token matches, and decodes from.
func (t *Tokenizer) pattern(token *addedToken) string {
	if token.Normalized {
		return t.normalize(token.Content)
	}
	return token.Content
}

type normalizer func(string) string

func newNormalizer(c *component) (normalizer, error) {
	forms := map[string]norm.Form{"NFC": norm.NFC, "NFD": norm.NFD, "NFKC": norm.NFKC, "NFKD": norm.NFKD}
	if form, ok := forms[c.Type]; ok {
		return form.String, nil
	}
	switch {
	case c.Type == "Lowercase": // İ is the one letter whose lower case has two characters.
		return func(text string) string { return strings.ToLower(strings.ReplaceAll(text, "İ", "i\u0307")) }, nil
	case c.Type == "Prepend":
		return func(text string) string { return c.Prepend + text }, nil
	case c.Type == "Replace" && c.Pattern.String != "":
		return strings.NewReplacer(c.Pattern.String, c.Content).Replace, nil
	case c.Type == "Replace":
		return nil, unsupported("normalizer", "Replace by regex")
	}
	return nil, unsupported("normalizer", c.Type)
}

func (t *Tokenizer) addPostProcessor(c *component) error {
	if c.Type == "ByteLevel" {
		return nil // It only moves offsets.
	}
	if c.Type != "TemplateProcessing" {
		return unsupported("post-processor", c.Type)
	}
	sides := [][]uint32{nil}
	for _, piece := range c.Single {
		if piece.SpecialToken == nil {
			sides = append(sides, nil)
			continue
		}
		token, ok := c.SpecialTokens[piece.SpecialToken.ID]
		if !ok {
			return fmt.Errorf("its post-processor does not define %q", piece.SpecialToken.ID)
		}
		sides[len(sides)-1] = append(sides[len(sides)-1], token.IDs...)
	}
	if len(sides) != 2 {
		return unsupported("post-processor", "TemplateProcessing without exactly one sequence")
	}
	t.prefix, t.suffix = append(sides[0], t.prefix...), append(t.suffix, sides[1]...)
	return nil
}
