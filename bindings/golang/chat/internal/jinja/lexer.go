package jinja

import (
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

type tokenKind int

const (
	endToken tokenKind = iota
	// A dataToken is text outside the tags.
	dataToken
	nameToken
	stringToken
	numberToken
	// A markToken is an operator, a bracket, or either end of a tag.
	markToken
)

type token struct {
	kind tokenKind
	text string
}

var (
	tagStart = regexp.MustCompile(`\{([{%#])([-+]?)`)
	rawStart = regexp.MustCompile(`^\s*raw\s*(-?)%\}`)
	rawEnd   = regexp.MustCompile(`\{%([-+]?)\s*endraw\s*([-+]?)%\}`)
	// The groups are in the order of the kinds of token, from nameToken on.
	codeToken = regexp.MustCompile(`(?s)^(?:([\pL_][\pL\pN_]*)|('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|` +
		`(0[xXoObB](?:_?[[:xdigit:]])+|` + digits + `(?:\.` + digits + `)?(?:[eE][-+]?` + digits + `)?)|` +
		`(//|\*\*|[=!<>]=|[-+/*%~\[\](){}<>=.:|,]))`)
	escapeCode = regexp.MustCompile(`(?s)\\(?:[0-7]{1,3}|x[[:xdigit:]]{2}|u[[:xdigit:]]{4}|U[[:xdigit:]]{8}|.)`)
)

const digits = `\d(?:_?\d)*`

// IsSpace is Python's, which also counts the four separator controls.
func IsSpace(r rune) bool { return unicode.IsSpace(r) || 0x1C <= r && r <= 0x1F }

// A lexer cuts source into tokens, and drops the white space that Jinja drops around tags.
type lexer struct {
	source string
	at     int
	tokens []token
}

func lex(source string) []token {
	// Jinja reads every line ending as \n, and drops the last.
	source = strings.TrimSuffix(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(source), "\n")
	l := &lexer{source: source}
	for {
		match := tagStart.FindStringSubmatchIndex(l.rest())
		if match == nil {
			return append(l.tokens, token{dataToken, l.rest()}, token{endToken, "the end"})
		}
		kind, sign := l.rest()[match[2]], l.rest()[match[4]:match[5]]
		l.data(match[0], sign, kind != '{')
		l.at += match[1]
		switch raw := rawStart.FindStringSubmatch(l.rest()); {
		case kind == '#':
			l.comment()
		case kind == '{':
			l.code("{{", "}}")
		case raw != nil:
			l.endTag(len(raw[0]), raw[1], false)
			l.raw()
		default:
			l.code("{%", "%}")
		}
	}
}

func (l *lexer) rest() string { return l.source[l.at:] }

// data emits the text before a tag, which begins with sign.
func (l *lexer) data(length int, sign string, isBlock bool) {
	text := l.rest()[:length]
	line := strings.LastIndexByte(text, '\n') + 1
	startsLine := line > 0 || l.at == 0 || l.source[l.at-1] == '\n'
	if sign == "-" {
		text = strings.TrimRightFunc(text, IsSpace)
	} else if sign == "" && isBlock && startsLine && strings.TrimFunc(text[line:], IsSpace) == "" {
		text = text[:line]
	}
	if text != "" {
		l.tokens = append(l.tokens, token{dataToken, text})
	}
}

// endTag skips to the end of a tag, which ends with sign, and the white space that goes with it.
func (l *lexer) endTag(length int, sign string, isBlock bool) {
	l.at += length
	if sign == "-" {
		l.skipSpace()
	} else if sign == "" && isBlock && strings.HasPrefix(l.rest(), "\n") {
		l.at++
	}
}

func (l *lexer) skipSpace() { l.at = len(l.source) - len(strings.TrimLeftFunc(l.rest(), IsSpace)) }

func (l *lexer) comment() {
	text, _, found := strings.Cut(l.rest(), "#}")
	if !found {
		panic(fault("a comment has no end"))
	}
	sign := ""
	if strings.HasSuffix(text, "-") || strings.HasSuffix(text, "+") {
		sign = text[len(text)-1:]
	}
	l.endTag(len(text)+2, sign, true)
}

func (l *lexer) raw() {
	match := rawEnd.FindStringSubmatchIndex(l.rest())
	if match == nil {
		panic(fault("a raw block has no end"))
	}
	l.data(match[0], l.rest()[match[2]:match[3]], true)
	l.endTag(match[1], l.rest()[match[4]:match[5]], true)
}

func (l *lexer) code(start, end string) {
	first, brackets := len(l.tokens), 0
	l.tokens = append(l.tokens, token{markToken, start})
	for {
		l.skipSpace()
		for _, sign := range []string{"", "-", "+"} {
			if brackets == 0 && strings.HasPrefix(l.rest(), sign+end) && sign+end != "+}}" {
				l.tokens = append(l.tokens, token{markToken, end})
				l.endTag(len(sign+end), sign, end == "%}")
				return
			}
		}
		next := l.token()
		if next.kind == markToken && strings.Contains("([{", next.text) {
			brackets++
		} else if next.kind == markToken && strings.Contains(")]}", next.text) {
			brackets--
		}
		l.tokens = append(l.tokens, next)
		limit(len(l.tokens)-first-1, maxTagTokens, "tokens in a tag")
	}
}

func (l *lexer) token() token {
	match := codeToken.FindStringSubmatch(l.rest())
	if match == nil {
		panic(fault("line %d: a tag has no end, or cannot hold %.10q", 1+strings.Count(l.source[:l.at], "\n"), l.rest()))
	}
	next := token{nameToken, match[0]}
	for match[1+next.kind-nameToken] == "" {
		next.kind++
	}
	if next.kind == numberToken && l.source[l.at-1] == '.' { // In a.0.1, each number is an index.
		next.text, _, _ = strings.Cut(next.text, ".")
	}
	l.at += len(next.text)
	if next.kind == stringToken {
		next.text = escapeCode.ReplaceAllStringFunc(next.text[1:len(next.text)-1], unescape)
	}
	return next
}

func unescape(code string) string {
	letter, base, number := code[1], 16, code[2:]
	switch at := strings.IndexByte(`\'"abfnrtv`, letter); {
	case at >= 0:
		return "\\'\"\a\b\f\n\r\t\v"[at : at+1]
	case letter == '\n':
		return ""
	case '0' <= letter && letter <= '7':
		base, number = 8, code[1:]
	case letter < utf8.RuneSelf && !strings.ContainsRune("xuUN", rune(letter)):
		return code
	}
	point, err := strconv.ParseInt(number, base, 32)
	if err != nil || !utf8.ValidRune(rune(point)) {
		panic(unsupported("the escape %s", code))
	}
	return string(rune(point))
}
