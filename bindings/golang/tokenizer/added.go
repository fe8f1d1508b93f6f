package tokenizer

import (
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

type addedToken struct {
	ID                                  uint32
	Content                             string
	SingleWord                          bool `json:"single_word"`
	LStrip, RStrip, Normalized, Special bool
}

// addedTokens finds the tokens that are matched whole, before the model sees a text. It changes
// only while the tokenizer loads.
type addedTokens struct {
	byContent map[string]*addedToken
	// lengths holds, for each first byte, the lengths of its tokens in ascending order.
	lengths [256][]int
}

// A segment is an added token, or the text between two.
type segment struct {
	text  string
	token *addedToken
}

func (a *addedTokens) add(content string, token *addedToken) {
	if content == "" {
		return
	}
	if a.byContent == nil {
		a.byContent = map[string]*addedToken{}
	}
	a.byContent[content] = token
	lengths := &a.lengths[content[0]]
	if at, found := slices.BinarySearch(*lengths, len(content)); !found {
		*lengths = slices.Insert(*lengths, at, len(content))
	}
}

// longestPrefix returns the longest token that begins text, which must not be empty, or nil.
func (a *addedTokens) longestPrefix(text string) (token *addedToken, length int) {
	for _, length := range slices.Backward(a.lengths[text[0]]) {
		if length <= len(text) {
			if token := a.byContent[text[:length]]; token != nil {
				return token, length
			}
		}
	}
	return nil, 0
}

func (a *addedTokens) split(text string) []segment {
	var segments []segment
	// A token may itself be white space, so neither strip reads a run of that twice.
	done, spaceEnd := 0, 0
	for at := 0; at < len(text); {
		token, length := a.longestPrefix(text[at:])
		start, end := at, at+length
		at += max(length, 1)
		if token == nil || token.SingleWord && touchesWord(text[:start], text[end:]) {
			continue
		}
		if token.LStrip && done < start {
			start = done + len(strings.TrimRightFunc(text[done:start], unicode.IsSpace))
		}
		if token.RStrip {
			spaceEnd = len(text) - len(strings.TrimLeftFunc(text[max(end, spaceEnd):], unicode.IsSpace))
			end = spaceEnd
		}
		if done < start {
			segments = append(segments, segment{text: text[done:start]})
		}
		segments, done = append(segments, segment{token: token}), end
	}
	if done < len(text) {
		segments = append(segments, segment{text: text[done:]})
	}
	return segments
}

func touchesWord(before, after string) bool {
	last, _ := utf8.DecodeLastRuneInString(before)
	next, _ := utf8.DecodeRuneInString(after)
	return isWord(last) || isWord(next)
}

// isWord reports whether Unicode's \w matches a character.
func isWord(r rune) bool {
	return unicode.In(r, unicode.L, unicode.M, unicode.Nd, unicode.Nl, unicode.Pc,
		unicode.Other_Alphabetic, unicode.Join_Control)
}
