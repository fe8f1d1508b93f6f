package replies

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf16"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/jsonvalue"
	"example.com/sglang-scheduler/bindings/golang/chat/internal/pattern"
)

const maxDepth = 100

var (
	errMalformed = errors.New("the value is malformed")

	nameWord   = regexp.MustCompile(`^[A-Za-z_][\pL\pN_]*(?:[-.][\pL\pN_]+)*`)
	bareKey    = regexp.MustCompile(`^[^\s\pZ:,{}\[\]]+`)
	numberWord = regexp.MustCompile(`^-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?`)
	escape     = regexp.MustCompile(`(?s)\\(?:u[dD][89abAB][[:xdigit:]]{2}\\u[dD][c-fC-F][[:xdigit:]]{2}|` +
		`x[[:xdigit:]]{2}|u[[:xdigit:]]{4}|U00(?:0[0-9a-f]|10)[[:xdigit:]]{4}|.)`)

	constants = map[string]any{"true": true, "True": true, "false": false, "False": false, "null": nil, "None": nil}
)

func trim(text string) string      { return strings.TrimFunc(text, pattern.IsSpace) }
func trimLeft(text string) string  { return strings.TrimLeftFunc(text, pattern.IsSpace) }
func trimRight(text string) string { return strings.TrimRightFunc(text, pattern.IsSpace) }

// parseJSON also takes control characters in strings, since models write newlines there.
func parseJSON(text string) (any, error) {
	escaped := make([]byte, 0, len(text))
	isInString, isEscaped := false, false
	for _, b := range []byte(text) {
		if isInString && !isEscaped && b < ' ' {
			escaped = fmt.Appendf(escaped, `\u%04x`, b)
			continue
		}
		escaped = append(escaped, b)
		isInString, isEscaped = isInString != (b == '"' && !isEscaped), b == '\\' && !isEscaped
	}
	return jsonvalue.Parse(string(escaped))
}

// A quote is a pair of marks around a string that has no escapes.
type quote struct{ opening, closing string }

// A literalReader reads values as models write them: JSON, Python's literals, and dialects of either.
// It reads one text once, from left to right. After a failure, nothing more matches.
type literalReader struct {
	rest        string
	quotes      []quote
	hasBareKeys bool
	hasFailed   bool
}

// readValue reads the whole text as one value.
func (r *literalReader) readValue() (any, error) { return r.whole(r.value(0)) }

// readCalls reads `[f(a=1), g()]`, or such calls without the brackets and commas.
func (r *literalReader) readCalls() (any, error) {
	calls := []any{}
	if r.take("[") {
		r.items("]", func() { calls = append(calls, r.call()) })
		return r.whole(calls)
	}
	for more := true; more; more = r.take(",") || r.rest != "" {
		calls = append(calls, r.call())
	}
	return r.whole(calls)
}

func (r *literalReader) whole(value any) (any, error) {
	if r.hasFailed || trimLeft(r.rest) != "" {
		return nil, errMalformed
	}
	return value, nil
}

func (r *literalReader) call() any {
	call, arguments := new(jsonvalue.Object), new(jsonvalue.Object)
	call.Set("name", r.word(nameWord))
	call.Set("arguments", arguments)
	r.expect("(")
	r.items(")", func() {
		key := r.word(nameWord)
		r.expect("=")
		arguments.Set(key, r.value(0))
	})
	return call
}

func (r *literalReader) value(depth int) any {
	if depth > maxDepth {
		r.fail()
	}
	if text, ok := r.quoted(); ok {
		return text
	}
	if r.take("{") {
		members := new(jsonvalue.Object)
		r.items("}", func() { members.Set(r.key(), r.value(depth+1)) })
		return members
	}
	for _, pair := range []string{"[]", "()"} {
		if r.take(pair[:1]) {
			list := []any{}
			r.items(pair[1:], func() { list = append(list, r.value(depth+1)) })
			return list
		}
	}
	if numberWord.MatchString(r.rest) {
		return json.Number(r.word(numberWord))
	}
	constant, ok := constants[r.word(nameWord)]
	if !ok {
		r.fail()
	}
	return constant
}

func (r *literalReader) key() string {
	key, ok := r.quoted()
	if !ok && r.hasBareKeys {
		key = r.word(bareKey)
	} else if !ok {
		r.fail()
	}
	r.expect(":")
	return key
}

func (r *literalReader) quoted() (text string, ok bool) {
	for _, q := range r.quotes {
		if r.take(q.opening) {
			if text, r.rest, ok = strings.Cut(r.rest, q.closing); !ok {
				r.fail()
			}
			return text, ok
		}
	}
	for _, mark := range []string{"'", `"`} {
		if !r.take(mark) {
			continue
		}
		for end := 0; end < len(r.rest); end++ {
			if r.rest[end] == '\\' {
				end++
			} else if r.rest[end] == mark[0] {
				text, r.rest = r.rest[:end], r.rest[end+1:]
				return escape.ReplaceAllStringFunc(text, unescape), true
			}
		}
		r.fail()
	}
	return "", false
}

// items calls read for each item, and consumes the commas and the closing bracket.
func (r *literalReader) items(closing string, read func()) {
	for !r.take(closing) {
		if read(); !r.take(",") {
			r.expect(closing)
			return
		}
	}
}

func (r *literalReader) word(kind *regexp.Regexp) string {
	r.rest = trimLeft(r.rest)
	word := kind.FindString(r.rest)
	if r.rest = r.rest[len(word):]; word == "" {
		r.fail()
	}
	return word
}

func (r *literalReader) take(mark string) (ok bool) {
	r.rest, ok = strings.CutPrefix(trimLeft(r.rest), mark)
	return ok
}

func (r *literalReader) expect(mark string) {
	if !r.take(mark) {
		r.fail()
	}
}

func (r *literalReader) fail() { r.rest, r.hasFailed = "", true }

// unescape leaves an unknown escape as it is, as Python does.
func unescape(sequence string) string {
	code := func(digits string) rune {
		value, _ := strconv.ParseInt(digits, 16, 32) // The pattern has checked them.
		return rune(value)
	}
	switch short := strings.IndexByte(`\'"/bfnrt`, sequence[1]); {
	case short >= 0:
		return "\\'\"/\b\f\n\r\t"[short : short+1]
	case len(sequence) == len(`\ud83d\ude42`):
		return string(utf16.DecodeRune(code(sequence[2:6]), code(sequence[8:])))
	case len(sequence) > len(`\x`) && strings.Contains("xuU", sequence[1:2]):
		return string(code(sequence[2:]))
	}
	return sequence
}
