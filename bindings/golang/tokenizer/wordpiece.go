package tokenizer

import (
	"errors"
	"unicode/utf8"
)

// wordPiece is BERT's model. It takes the longest piece that fits, again and again.
type wordPiece struct {
	first, continuing pieces
	unknown           uint32
	// A word with more characters than maxWordLength is unknown.
	maxWordLength int64
}

func newWordPiece(spec *modelSpec) (model, vocabulary, error) {
	vocab, unknown, err := spec.readVocabulary()
	if err != nil {
		return nil, nil, err
	}
	if unknown == nil || spec.Prefix == nil || spec.MaxWordLength == nil {
		return nil, nil, errors.New("its WordPiece model needs unk_token, continuing_subword_prefix and max_input_chars_per_word")
	}
	return &wordPiece{
		first: vocab.piecesAfter(""), continuing: vocab.piecesAfter(*spec.Prefix),
		unknown: *unknown, maxWordLength: int64(*spec.MaxWordLength),
	}, vocab, nil
}

func (m *wordPiece) appendWord(ids []uint32, word string) ([]uint32, error) {
	if int64(utf8.RuneCountInString(word)) > m.maxWordLength {
		return append(ids, m.unknown), nil
	}
	before := len(ids)
	for choices := m.first; word != ""; choices = m.continuing {
		var longest piece
		for found := range choices.beginning(word) {
			longest = found
		}
		if longest.text == "" { // One gap makes the whole word unknown.
			return append(ids[:before], m.unknown), nil
		}
		ids, word = append(ids, longest.id), word[len(longest.text):]
	}
	return ids, nil
}
