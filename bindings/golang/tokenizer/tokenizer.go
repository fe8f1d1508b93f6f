// Package tokenizer reads Hugging Face's tokenizer.json in pure Go.
//
// It covers byte-level and byte-fallback BPE, as GPT-2, SmolLM2, Qwen and Llama use them, WordPiece
// as BERT and MiniLM use it, and Unigram as XLM-RoBERTa and T5 use it. A file with a component that it
// does not know fails to load, with an error that matches [errors.ErrUnsupported].
package tokenizer

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"
)

// escapeMark is two noncharacters, which Unicode reserves for a program's internal use.
const escapeMark = "\uFDD0\uFDEF"

// A Tokenizer turns text into token ids and back. It is safe for concurrent use.
type Tokenizer struct {
	// rawAdded is matched before the text is normalized, and normalizedAdded after.
	rawAdded, normalizedAdded addedTokens
	specials                  addedTokens
	normalizers               []normalizer
	preTokenizers             []preTokenizer
	model                     model
	vocab                     vocabulary
	// The post-processor puts prefix and suffix around a text.
	prefix, suffix []uint32
	// pair is how it joins two texts, unless pairErr says why we cannot.
	pair    layout
	pairErr error

	// spelled holds the bytes that each token adds in the middle of a text.
	spelled map[uint32]string
	// padding is what precedes a text's first word, and what Decode takes off again.
	padding    string
	specialIDs map[uint32]bool
	addedIDs   map[string]uint32
	settings
}

// Encode returns the ids of all of text, never padded or truncated. With addSpecialTokens it adds
// those that the model expects around a text, such as BOS. Text that is not UTF-8 is an error.
func (t *Tokenizer) Encode(text string, addSpecialTokens bool) ([]uint32, error) {
	if !utf8.ValidString(text) {
		return nil, errors.New("tokenizer: the text is not valid UTF-8")
	}
	ids := []uint32{}
	if addSpecialTokens {
		ids = append(ids, t.prefix...)
	}
	for i, raw := range t.rawAdded.split(text) {
		var err error
		if raw.token != nil {
			ids = append(ids, raw.token.ID)
		} else if ids, err = t.appendText(ids, raw.text, i == 0); err != nil {
			return nil, fmt.Errorf("tokenizer: %w", err)
		}
	}
	if addSpecialTokens {
		ids = append(ids, t.suffix...)
	}
	return ids, nil
}

// appendText encodes what lies between the added tokens that are matched before normalizing.
func (t *Tokenizer) appendText(ids []uint32, text string, startsText bool) ([]uint32, error) {
	text, err := t.normalize(text)
	if err != nil {
		return nil, err
	}
	for i, part := range t.normalizedAdded.split(text) {
		if part.token != nil {
			ids = append(ids, part.token.ID)
			continue
		}
		words, err := t.words(strings.ReplaceAll(part.text, escapeMark, ""), startsText && i == 0)
		if err != nil {
			return nil, err
		}
		for _, word := range words {
			if ids, err = t.model.appendWord(ids, word); err != nil {
				return nil, err
			}
		}
	}
	return ids, nil
}

// Escape marks the special tokens in text, so that [Tokenizer.Encode] spells them out as ordinary
// characters. Use it on untrusted text before that joins a prompt. A special token of one character
// has no other spelling, and becomes U+FFFD.
func (t *Tokenizer) Escape(text string) string {
	var escaped strings.Builder
	for text != "" {
		_, size := utf8.DecodeRuneInString(text)
		switch token, _ := t.specials.longestPrefix(text); {
		case token == nil:
			escaped.WriteString(text[:size])
		case t.specials.byContent[text[:size]] != nil:
			escaped.WriteRune(utf8.RuneError)
		default:
			escaped.WriteString(text[:size] + escapeMark)
		}
		text = text[size:]
	}
	return escaped.String()
}

// TokenID returns the id of one token, as tokenizer.json spells it.
func (t *Tokenizer) TokenID(token string) (id uint32, ok bool) {
	if id, ok = t.addedIDs[token]; !ok {
		id, ok = t.vocab[token]
	}
	return id, ok
}

// IsSpecial reports whether id is a token that decoding can skip.
func (t *Tokenizer) IsSpecial(id uint32) bool { return t.specialIDs[id] }

// SpecialTokenIDs returns the ids that decoding can skip, in ascending order.
func (t *Tokenizer) SpecialTokenIDs() []uint32 { return slices.Sorted(maps.Keys(t.specialIDs)) }

// NamedTokens returns the tokens that the configuration names, under keys such as "eos_token".
func (t *Tokenizer) NamedTokens() map[string]string { return maps.Clone(t.named) }

// ChatTemplates returns the Jinja sources by name. A model's only template is named "default".
func (t *Tokenizer) ChatTemplates() map[string]string { return maps.Clone(t.templates) }

// ResponseTemplate returns the JSON in which the configuration says how to read a chat's reply, or "".
func (t *Tokenizer) ResponseTemplate() string { return t.responseTemplate }

func (t *Tokenizer) words(text string, startsText bool) ([]string, error) {
	words := []string{text}
	for _, step := range t.preTokenizers {
		var finer []string
		for i, word := range words {
			if word == "" {
				continue
			}
			pieces, err := step(word, startsText && i == 0)
			if err != nil {
				return nil, err
			}
			startsText = startsText && (i > 0 || keepsStart(word, pieces))
			finer = append(finer, pieces...)
		}
		words = finer
	}
	return words, nil
}

// keepsStart reports whether a step left the beginning of text in its first word. Those steps that
// respell a text never drop any of it.
func keepsStart(text string, words []string) bool {
	return len(words) > 0 && (strings.HasPrefix(text, words[0]) || len(strings.Join(words, "")) >= len(text))
}
