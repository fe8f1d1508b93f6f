package tokenizer

import (
	"encoding/base64"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/clipperhouse/uax29/v2/graphemes"
)

// The tokenizers library looks up a grapheme cluster whole only if it has at most this many bytes.
const maxClusterBytes = 5

// A charsmap is SentencePiece's compiled table of replacements.
type charsmap struct {
	// trie is a double array in the layout of Darts-clone. Its values are offsets in replacements.
	trie []unit
	// Each of the replacements ends with a zero byte.
	replacements string
}

// A unit is a node of the trie, or else a value.
type unit uint32

const valueFlag = 1 << 31

func (u unit) isValue() bool  { return u&valueFlag != 0 }
func (u unit) value() int     { return int(u &^ valueFlag) }
func (u unit) hasValue() bool { return u&(1<<8) != 0 }
func (u unit) offset() int    { return int(u>>10) << (u & (1 << 9) >> 6) }

func newPrecompiled(encoded string) (normalizer, error) {
	m, err := readCharsmap(encoded)
	if err != nil {
		return nil, fmt.Errorf("its precompiled_charsmap is invalid: %w", err)
	}
	return infallible(m.normalize), nil
}

// readCharsmap checks every node, so that a search needs no checks of its own.
func readCharsmap(encoded string) (*charsmap, error) {
	data, err := base64.StdEncoding.DecodeString(encoded)
	if err != nil {
		return nil, err
	}
	if len(data) < 4 || int64(binary.LittleEndian.Uint32(data)) > int64(len(data)-4) {
		return nil, errors.New("it is cut short")
	}
	trie := make([]unit, binary.LittleEndian.Uint32(data)/4)
	for i := range trie {
		trie[i] = unit(binary.LittleEndian.Uint32(data[4+4*i:]))
	}
	m := &charsmap{trie, string(data[4+4*len(trie):])}
	if len(trie) == 0 || trie[0].isValue() {
		return nil, errors.New("its trie has no root")
	}
	if !utf8.ValidString(m.replacements) {
		return nil, errors.New("its replacements are not UTF-8")
	}
	for at, node := range trie {
		if node.isValue() {
			continue
		}
		children := at ^ node.offset()
		if children|0xFF >= len(trie) || node.hasValue() && !m.startsReplacement(trie[children].value()) {
			return nil, fmt.Errorf("node %d of its trie leads nowhere", at)
		}
	}
	return m, nil
}

func (m *charsmap) startsReplacement(at int) bool {
	return at < len(m.replacements) && utf8.RuneStart(m.replacements[at])
}

// find returns the replacement of the shortest key that text begins with. SentencePiece takes the
// longest, but we follow the tokenizers library.
func (m *charsmap) find(text string) (replacement string, ok bool) {
	at := m.trie[0].offset()
	for _, b := range []byte(text) {
		at ^= int(b)
		node := m.trie[at]
		if b == 0 || node.isValue() || byte(node) != b {
			break
		}
		if at ^= node.offset(); node.hasValue() {
			replacement, _, _ = strings.Cut(m.replacements[m.trie[at].value():], "\x00")
			return replacement, true
		}
	}
	return "", false
}

func (m *charsmap) normalize(text string) string {
	var normalized strings.Builder
	for clusters := graphemes.FromString(text); clusters.Next(); {
		cluster := clusters.Value()
		if replacement, ok := m.find(cluster); ok && len(cluster) <= maxClusterBytes {
			normalized.WriteString(replacement)
			continue
		}
		for _, r := range cluster {
			if replacement, ok := m.find(string(r)); ok {
				normalized.WriteString(replacement)
			} else {
				normalized.WriteRune(r)
			}
		}
	}
	return normalized.String()
}
