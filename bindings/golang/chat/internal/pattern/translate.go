package pattern

import (
	"errors"
	"fmt"
	"regexp"
	"regexp/syntax"
	"strings"
	"unicode"
	"unicode/utf8"
)

// A look-ahead is compiled as a group with one of these names, which Python would not allow.
const ahead, notAhead = "0ahead", "0notAhead"

func isLook(name string) bool { return name == ahead || name == notAhead }

const escapePattern = `\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|.)`

var (
	escapes = regexp.MustCompile(`(?s)` + escapePattern + `|\[`)
	// pieces finds what Go may spell otherwise, and takes a class whole.
	pieces        = regexp.MustCompile(`(?s)` + escapePattern + `|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?(?:<?[=!]|P?<|.)|\{,\d*\}|\|`)
	unknownEscape = regexp.MustCompile(`^\\[^[:^alnum:]ntrfv]$`)

	spellings = map[string]string{
		"(?=": "(?P<" + ahead + ">", "(?!": "(?P<" + notAhead + ">", "(?:": "(?:", "(?<": "(?<", "(?P<": "(?P<",
		`\Z`: `\z`, `\G`: `\A`, `\A`: `\A`,
		"|": "|()", // The group keeps Go from merging alternatives into a class, which spells no marker.
	}
	// Python's classes cover all of Unicode, and Go's only ASCII.
	classes = map[string]string{`\s`: `\t-\r\x1c-\x1f\x85\pZ`, `\w`: `\pL\pN_`, `\d`: `\p{Nd}`}

	errTooLarge = errors.New("it has too many parts")
	faults      = map[syntax.ErrorCode]string{
		syntax.ErrInvalidRepeatOp:       "a repeat that is possessive, or of nothing",
		syntax.ErrMissingRepeatArgument: "a repeat that is possessive, or of nothing",
		syntax.ErrInvalidRepeatSize:     "too many parts, or a repeat whose bounds are reversed",
		syntax.ErrMissingParen:          "a '(' that is not closed",
		syntax.ErrUnexpectedParen:       "a ')' that closes nothing",
		syntax.ErrMissingBracket:        "a malformed class",
		syntax.ErrInvalidCharRange:      "a malformed class",
	}
)

// IsSpace reports whether Python's \s matches r, and so whether its strip removes r.
func IsSpace(r rune) bool { return unicode.IsSpace(r) || '\x1c' <= r && r <= '\x1f' }

// parse rewrites Python's syntax as Go's, and reads that.
func parse(source string) (*syntax.Regexp, error) {
	var refusal error
	translated := pieces.ReplaceAllStringFunc(strings.TrimPrefix(source, "(?s)"), func(piece string) string {
		switch {
		case spellings[piece] != "":
			return spellings[piece]
		case piece[0] == '{':
			return "{0" + piece[1:]
		case piece[0] == '[':
			return "[" + escapes.ReplaceAllStringFunc(piece[1:], translateEscape)
		case classes[strings.ToLower(piece)] != "":
			return "[" + translateEscape(piece) + "]"
		case piece[0] == '(':
			refusal = errors.New("it has a look-behind, a flag or another unsupported kind of group")
		case unknownEscape.MatchString(piece):
			refusal = fmt.Errorf("it has the unsupported escape %s", piece)
		default:
			return translateEscape(piece)
		}
		return ""
	})
	if refusal != nil {
		return nil, refusal
	}
	tree, err := syntax.Parse(translated, syntax.Perl|syntax.DotNL)
	if fault, ok := errors.AsType[*syntax.Error](err); ok { // Its own text would show the translation.
		if faults[fault.Code] != "" {
			return nil, errors.New("it has " + faults[fault.Code])
		}
		return nil, errors.New(fault.Code.String())
	}
	return tree, err
}

// translateEscape spells an escape, or an opening bracket, as the inside of a class.
func translateEscape(escape string) string {
	switch class := classes[strings.ToLower(escape)]; {
	case escape == "[":
		return `\[`
	case classes[escape] != "":
		return class
	case class != "":
		rest, _ := syntax.Parse("[^"+class+"]", syntax.Perl) // The class is our own.
		var ranges strings.Builder
		for i := 0; i < len(rest.Rune); i += 2 {
			fmt.Fprintf(&ranges, `\x{%x}-\x{%x}`, rest.Rune[i], rest.Rune[i+1])
		}
		return ranges.String()
	case escape[1] >= utf8.RuneSelf:
		return escape[1:]
	case len(escape) > len(`\u`):
		return `\x{` + escape[2:] + "}"
	}
	return escape
}
