package tokenizer

import (
	"encoding/hex"
	"strings"
	"unicode/utf8"

	"example.com/sglang-scheduler/bindings/golang/internal/partial"
)

// Decode returns a whole text, in which invalid bytes are U+FFFD. An id that the tokenizer lacks adds
// nothing. Use a [Decoder] for a continuation, whose leading space matters.
func (t *Tokenizer) Decode(ids []uint32, skipSpecialTokens bool) string {
	decoder := t.NewDecoder(skipSpecialTokens)
	var text strings.Builder
	for _, id := range ids {
		text.WriteString(decoder.Push(id))
	}
	return strings.TrimPrefix(text.String()+decoder.Flush(), t.padding)
}

// TokenBytes returns the bytes that a token adds in the middle of a text, with the space that begins
// a word. They may be only part of a character. An id that the tokenizer lacks has none.
func (t *Tokenizer) TokenBytes(id uint32) []byte { return []byte(t.spelled[id]) }

// A Decoder decodes one continuation, a token at a time. All that it returns is valid UTF-8. It is
// not safe for concurrent use.
type Decoder struct {
	tokenizer         *Tokenizer
	skipSpecialTokens bool
	// unfinished holds the first bytes of a character whose rest has not come.
	unfinished string
	// fromPrompt is true while all of unfinished is the prompt's.
	fromPrompt bool
}

// NewDecoder starts decoding a continuation.
func (t *Tokenizer) NewDecoder(skipSpecialTokens bool) *Decoder {
	return &Decoder{tokenizer: t, skipSpecialTokens: skipSpecialTokens}
}

// NewDecoderAfter is [Tokenizer.NewDecoder] for what follows prompt. A character that prompt begins
// comes whole with its last token.
func (t *Tokenizer) NewDecoderAfter(prompt []uint32, skipSpecialTokens bool) *Decoder {
	var tail string
	for _, id := range prompt[max(0, len(prompt)-partial.MaxBytes):] {
		if !skipSpecialTokens || !t.IsSpecial(id) {
			tail += t.spelled[id]
		}
	}
	d := t.NewDecoder(skipSpecialTokens)
	d.unfinished = partial.Character(tail)
	d.fromPrompt = d.unfinished != ""
	return d
}

// Push returns the characters that id completes. Invalid bytes become U+FFFD.
func (d *Decoder) Push(id uint32) string {
	if d.skipSpecialTokens && d.tokenizer.IsSpecial(id) {
		return ""
	}
	data := d.unfinished + d.tokenizer.spelled[id]
	if d.fromPrompt && len(data) > len(d.unfinished) {
		// If the token does not go on with the prompt's character, those bytes are not ours.
		if joined := data[:len(d.unfinished)+1]; utf8.FullRuneInString(joined) && !utf8.ValidString(joined) {
			data = data[len(d.unfinished):]
		}
		d.fromPrompt = false
	}
	if d.unfinished = ""; utf8.ValidString(data) {
		return data
	}
	var text strings.Builder
	for utf8.FullRuneInString(data) {
		r, size := utf8.DecodeRuneInString(data)
		// As in Python and Rust, a character that is cut short is one U+FFFD, not one a byte.
		for size < len(data) && !utf8.FullRuneInString(data[:size+1]) {
			size++
		}
		text.WriteRune(r)
		data = data[size:]
	}
	d.unfinished = data
	return text.String()
}

// Flush returns U+FFFD if a character is unfinished, and starts afresh.
func (d *Decoder) Flush() string {
	isBroken := d.unfinished != "" && !d.fromPrompt
	if d.unfinished, d.fromPrompt = "", false; !isBroken {
		return ""
	}
	return string(utf8.RuneError)
}

// spelling is the "decoder" of tokenizer.json, as it applies to one token.
type spelling struct {
	replacements [][2]string
	// byteOf is nil unless the decoder is byte-level.
	byteOf          map[rune]byte
	fallback, fused bool
	padding         string
	// A token gets wordStart before it, unless it has subwordPrefix to lose.
	wordStart, subwordPrefix string
}

// glued is what WordPiece's cleanup joins to the word before.
var glued = []string{".", "?", "!", ",", "n't", "'m", "'s", "'ve", "'re"}

func newSpelling(decoder *component) (*spelling, error) {
	if decoder == nil { // The tokenizers library then joins tokens with spaces.
		return &spelling{padding: " ", wordStart: " "}, nil
	}
	s := &spelling{}
	for _, step := range decoder.steps() {
		if err := s.add(step); err != nil {
			return nil, err
		}
	}
	return s, nil
}

func (s *spelling) add(c *component) error {
	switch {
	case c.Type == "ByteLevel":
		s.byteOf = map[rune]byte{}
		for b, r := range byteAlphabet() {
			s.byteOf[r] = byte(b)
		}
	case c.Type == "ByteFallback":
		s.fallback = true
	case c.Type == "Fuse":
		s.fused = true
	case c.Type == "Replace" && c.Pattern.String != "":
		s.replacements = append(s.replacements, [2]string{c.Pattern.String, c.Content})
	case c.Type == "Strip" && s.fused && (c.Start == 0 || c.Start == 1) && c.Stop == 0:
		s.padding = strings.Repeat(c.Content, c.Start)
	case c.Type == "Metaspace" && c.Replacement != "":
		s.replacements = append(s.replacements, [2]string{c.Replacement, " "})
		if c.prepends() {
			s.padding = " "
		}
	case c.Type == "WordPiece" && c.Prefix != "":
		s.padding, s.wordStart, s.subwordPrefix = " ", " ", c.Prefix
		if c.Cleanup {
			for _, tail := range glued {
				s.replacements = append(s.replacements, [2]string{" " + tail, tail})
			}
		}
	default:
		return unsupported("decoder", c.Type)
	}
	return nil
}

func (s *spelling) spell(token string) string {
	if rest, ok := strings.CutPrefix(token, s.subwordPrefix); ok && s.subwordPrefix != "" {
		token = rest
	} else {
		token = s.wordStart + token
	}
	for _, pair := range s.replacements {
		token = strings.ReplaceAll(token, pair[0], pair[1])
	}
	if s.fallback && len(token) == len("<0x00>") && token[:3] == "<0x" && token[5] == '>' {
		if b, err := hex.DecodeString(token[3:5]); err == nil {
			return string(b)
		}
	}
	var data []byte
	for _, r := range token {
		b, ok := s.byteOf[r]
		if !ok {
			return token
		}
		data = append(data, b)
	}
	return string(data)
}
