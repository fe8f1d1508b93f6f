package tokenizer

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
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

	Lowercase          *bool
	CleanText          *bool  `json:"clean_text"`
	HandleChineseChars *bool  `json:"handle_chinese_chars"`
	StripAccents       *bool  `json:"strip_accents"`
	StripLeft          bool   `json:"strip_left"`
	StripRight         bool   `json:"strip_right"`
	Charsmap           string `json:"precompiled_charsmap"`

	Prefix  string
	Cleanup bool

	Cls, Sep      [2]json.RawMessage
	Single, Pair  []templatePiece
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
	if t.model, t.vocab, err = s.Model.build(); err != nil {
		return nil, err
	}
	if t.normalizers, err = buildSteps(s.Normalizer, newNormalizer); err != nil {
		return nil, err
	}
	if t.preTokenizers, err = buildSteps(s.PreTokenizer, newPreTokenizer); err != nil {
		return nil, err
	}
	if err := t.setPostProcessors(s.PostProcessor.steps()); err != nil {
		return nil, err
	}
	if slices.Contains(s.AddedTokens, nil) {
		return nil, errors.New("an added token is null")
	}
	added, err := side.addedTokens(s.AddedTokens, t.vocab)
	if err != nil {
		return nil, err
	}
	spelling, err := newSpelling(s.Decoder)
	if err != nil {
		return nil, err
	}
	t.padding, t.spelled = spelling.padding, make(map[uint32]string, len(t.vocab))
	for token, id := range t.vocab {
		t.spelled[id] = spelling.spell(token)
	}
	spelling.byteOf = nil // Added tokens are stored as plain text.
	for _, token := range added {
		// This is the text that the token matches, and decodes from.
		pattern := token.Content
		if token.Normalized {
			if pattern, err = t.normalize(pattern); err != nil {
				return nil, err
			}
		}
		t.addToken(token, pattern, side.config["split_special_tokens"] == true)
		t.spelled[token.ID] = spelling.spell(pattern)
	}
	return t, nil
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

func (t *Tokenizer) addToken(token *addedToken, pattern string, splitsSpecial bool) {
	t.addedIDs[token.Content] = token.ID
	switch {
	case token.Special && splitsSpecial: // Its text is encoded as ordinary characters.
	case token.Normalized:
		t.normalizedAdded.add(pattern, token)
	default:
		t.rawAdded.add(pattern, token)
	}
	if token.Special {
		t.specials.add(token.Content, token)
		t.specialIDs[token.ID] = true
	}
}
