package tokenizer

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"slices"
	"sort"
	"strings"
)

// A model turns one word into token ids. It never changes once it is loaded.
type model interface {
	appendWord(ids []uint32, word string) ([]uint32, error)
}

// modelSpec has the fields of every model.
type modelSpec struct {
	Type string
	// The shapes of Vocab and Merges depend on Type.
	Vocab, Merges json.RawMessage
	Dropout       float64
	UnkToken      *string `json:"unk_token"`
	UnkID         *uint32 `json:"unk_id"`
	Prefix        *string `json:"continuing_subword_prefix"`
	Suffix        string  `json:"end_of_word_suffix"`
	MaxWordLength *uint32 `json:"max_input_chars_per_word"`
	FuseUnk       bool    `json:"fuse_unk"`
	ByteFallback  bool    `json:"byte_fallback"`
	IgnoreMerges  bool    `json:"ignore_merges"`
}

// kind tells the model by its fields in an old file, which names no type.
func (s *modelSpec) kind() string {
	switch {
	case s.Type != "":
		return s.Type
	case s.Merges != nil:
		return "BPE"
	case s.MaxWordLength != nil:
		return "WordPiece"
	case bytes.HasPrefix(s.Vocab, []byte("[")):
		return "Unigram"
	}
	return "WordLevel"
}

func (s *modelSpec) build() (model, vocabulary, error) {
	if s.Vocab == nil {
		return nil, nil, errors.New("it has no vocabulary")
	}
	switch s.kind() {
	case "BPE":
		return newBPE(s)
	case "WordPiece":
		return newWordPiece(s)
	case "Unigram":
		return newUnigram(s)
	}
	return nil, nil, unsupported("model", s.kind())
}

// readVocabulary reads one that pairs tokens with ids, and finds the unknown token if it names one.
func (s *modelSpec) readVocabulary() (vocab vocabulary, unknown *uint32, err error) {
	if err := json.Unmarshal(s.Vocab, &vocab); err != nil {
		return nil, nil, fmt.Errorf("its vocabulary is invalid: %w", err)
	}
	if s.UnkToken == nil {
		return vocab, nil, nil
	}
	id, ok := vocab[*s.UnkToken]
	if !ok {
		return nil, nil, fmt.Errorf("its unk_token %q is not in the vocabulary", *s.UnkToken)
	}
	return vocab, &id, nil
}

// A vocabulary gives the id of each of a model's tokens.
type vocabulary map[string]uint32

// byteIDs spells text in tokens such as <0xC3>. It returns nil if one of them is missing.
func (v vocabulary) byteIDs(text string) (ids []uint32) {
	for _, b := range []byte(text) {
		id, ok := v[fmt.Sprintf("<0x%02X>", b)]
		if !ok {
			return nil
		}
		ids = append(ids, id)
	}
	return ids
}

// pieces is sorted by text, so it serves as a trie without the memory of one.
type pieces []piece

type piece struct {
	text string
	id   uint32
}

// piecesAfter returns what follows prefix in each token that begins with it.
func (v vocabulary) piecesAfter(prefix string) (found pieces) {
	for token, id := range v {
		if text, ok := strings.CutPrefix(token, prefix); ok && text != "" {
			found = append(found, piece{text, id})
		}
	}
	slices.SortFunc(found, func(a, b piece) int { return strings.Compare(a.text, b.text) })
	return found
}

// beginning yields the pieces that text begins with, the shortest first.
func (p pieces) beginning(text string) iter.Seq[piece] {
	return func(yield func(piece) bool) {
		// Each piece that is left begins with text[:at], and is longer than that.
		for left, at := p, 0; at < len(text) && len(left) > 0; at++ {
			left = left[sort.Search(len(left), func(i int) bool { return left[i].text[at] >= text[at] }):]
			left = left[:sort.Search(len(left), func(i int) bool { return left[i].text[at] > text[at] })]
			if len(left) > 0 && len(left[0].text) == at+1 {
				if !yield(left[0]) {
					return
				}
				left = left[1:]
			}
		}
	}
}
