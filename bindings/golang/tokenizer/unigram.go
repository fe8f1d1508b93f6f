package tokenizer

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

// An unknown character scores this much below the rarest piece.
const unknownPenalty = 10

// unigram is SentencePiece's model. It takes the pieces whose scores have the highest sum.
type unigram struct {
	vocab        vocabulary
	pieces       pieces
	scores       []float64
	unknown      *uint32
	unknownScore float64
	fallback     bool
}

func newUnigram(spec *modelSpec) (model, vocabulary, error) {
	var entries [][]any
	decoder := json.NewDecoder(bytes.NewReader(spec.Vocab))
	decoder.UseNumber()
	if err := decoder.Decode(&entries); err != nil {
		return nil, nil, fmt.Errorf("its vocabulary is invalid: %w", err)
	}
	if len(entries) == 0 {
		return nil, nil, errors.New("it has no vocabulary")
	}
	if spec.UnkID != nil && int64(*spec.UnkID) >= int64(len(entries)) {
		return nil, nil, fmt.Errorf("its unk_id %d is not in the vocabulary", *spec.UnkID)
	}
	m := &unigram{vocab: make(vocabulary, len(entries)), unknown: spec.UnkID, fallback: spec.ByteFallback}
	for id, entry := range entries {
		token, score, ok := readEntry(entry)
		if !ok {
			return nil, nil, fmt.Errorf("its vocabulary is invalid: entry %d is not a token and a score", id)
		}
		m.vocab[token], m.scores = uint32(id), append(m.scores, score)
	}
	m.pieces, m.unknownScore = m.vocab.piecesAfter(""), slices.Min(m.scores)-unknownPenalty
	return m, m.vocab, nil
}

func readEntry(entry []any) (token string, score float64, ok bool) {
	if len(entry) != 2 {
		return "", 0, false
	}
	token, ok = entry[0].(string)
	number, _ := entry[1].(json.Number)
	score, err := readScore(string(number))
	return token, score, ok && err == nil
}

// readScore rounds twice, as the tokenizers library does: first the digits, and then their quotient
// by a power of ten. That last bit decides between two orders of the same pieces.
func readScore(number string) (float64, error) {
	whole, fraction, _ := strings.Cut(number, ".")
	digits, err := strconv.ParseInt(whole+fraction, 10, 64)
	if err != nil {
		return strconv.ParseFloat(number, 64)
	}
	return float64(digits) / math.Pow10(len(fraction)), nil
}

// A path is the best way to spell a word up to some byte. Its last token has this length and id.
type path struct {
	score  float64
	length int
	id     uint32
}

func (m *unigram) appendWord(ids []uint32, word string) ([]uint32, error) {
	best, err := m.bestPaths(word)
	if err != nil {
		return nil, err
	}
	isUnknown := func(end int) bool { return m.unknown != nil && best[end].id == *m.unknown }
	before := len(ids)
	for end := len(word); end > 0; {
		start := end - best[end].length
		if isUnknown(end) {
			for start > 0 && isUnknown(start) {
				start -= best[start].length
			}
			for _, id := range slices.Backward(m.unknownIDs(word[start:end])) {
				ids = append(ids, id)
			}
		} else {
			ids = append(ids, best[end].id)
		}
		end = start
	}
	slices.Reverse(ids[before:])
	return ids, nil
}

// bestPaths is Viterbi's search. Of two paths with one score, that with the longer last token wins.
func (m *unigram) bestPaths(word string) ([]path, error) {
	best := make([]path, len(word)+1)
	offer := func(start, length int, id uint32, score float64) bool {
		score += best[start].score
		isBetter := best[start+length].length == 0 || score > best[start+length].score
		if isBetter {
			best[start+length] = path{score, length, id}
		}
		return isBetter
	}
	for start, r := range word {
		isKnown := false
		for found := range m.pieces.beginning(word[start:]) {
			offer(start, len(found.text), found.id, m.scores[found.id])
			isKnown = isKnown || len(found.text) == utf8.RuneLen(r)
		}
		if isKnown {
			continue
		}
		if m.unknown != nil {
			offer(start, utf8.RuneLen(r), *m.unknown, m.unknownScore)
		} else if offer(start, utf8.RuneLen(r), 0, m.unknownScore) {
			return nil, fmt.Errorf("the vocabulary lacks %q, and has no unk_id", r)
		}
	}
	return best, nil
}

// unknownIDs spells a whole run of unknown characters.
func (m *unigram) unknownIDs(run string) []uint32 {
	if id, ok := m.vocab[run]; ok {
		return []uint32{id}
	}
	if m.fallback {
		if ids := m.vocab.byteIDs(run); ids != nil {
			return ids
		}
	}
	return []uint32{*m.unknown}
}
