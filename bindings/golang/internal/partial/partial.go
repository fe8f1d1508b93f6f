// Package partial finds the character that a prompt's tokens leave unfinished.
package partial

import "unicode/utf8"

// MaxBytes is the most bytes that an unfinished character has, and so the most tokens.
const MaxBytes = utf8.UTFMax - 1

// Character returns the bytes at the end of text that begin a character and do not finish it.
func Character(text string) string {
	for start := len(text) - 1; start >= max(0, len(text)-MaxBytes); start-- {
		if !utf8.FullRuneInString(text[start:]) {
			return text[start:]
		}
	}
	return ""
}
