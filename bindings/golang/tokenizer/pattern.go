package tokenizer

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/dlclark/regexp2/v2"
)

// Patterns in tokenizer.json are written for Oniguruma, and regexp2 reads much of that syntax in
// another way without complaint. So each is translated, and syntax that is not known here is refused.

const (
	wordMembers = `\p{L}\p{M}\p{Nd}\p{Nl}\p{Pc}\p{Other_Alphabetic}`
	wordClass   = `[` + wordMembers + `]`
	// Outside brackets, Oniguruma also takes six numbers of Latin-1 for word characters.
	wordCharacter = `[` + wordMembers + `²³¹¼½¾]`
	maxNesting    = 100
)

// outsideClasses holds what stands for more than one character, or for a place.
var outsideClasses = map[string]string{
	`.`: `.`, `^`: `(?:\A|(?<=\n)(?!\z))`, `$`: `(?=\n|\z)`, `\A`: `\A`, `\z`: `\z`, `\Z`: `\Z`, `\R`: `\R`,
	`\w`: wordCharacter, `\W`: negated(wordCharacter),
	`\b`: `(?(?<=` + wordCharacter + `)(?!` + wordCharacter + `)|(?=` + wordCharacter + `))`,
	`\B`: `(?(?<=` + wordCharacter + `)(?=` + wordCharacter + `)|(?!` + wordCharacter + `))`,
}

var namedClasses = map[string]string{
	`\s`: `[\s]`, `\S`: `[\S]`, `\d`: `[\d]`, `\D`: `[\D]`,
	`\h`: `[0-9a-fA-F]`, `\H`: `[^0-9a-fA-F]`, `\w`: wordClass, `\W`: negated(wordClass),
}

var (
	groupStart = regexp.MustCompile(`^\((?:\?(?:[:=!>]|<[=!]|-?i:))?`)
	repetition = regexp.MustCompile(`^(?:[*+?][?+]?|\{\d+\}|\{(?:\d+,\d*|,\d+)\}\??)`)
	property   = regexp.MustCompile(`^\\([pP])\{(\^?)(\w+)\}`)
	codePoint  = regexp.MustCompile(`^\\(?:x([0-7][[:xdigit:]])|x\{([[:xdigit:]]{1,6})\}|u([[:xdigit:]]{4}))`)
	posixClass = regexp.MustCompile(`^\[:\^?\w+:\]`)
	// Ignoring case, Oniguruma lets these match one character, such as ß or a ligature.
	ligature = regexp.MustCompile(`(?i)^(?:s[st]|f[fil])`)
)

// A translator reads one pattern. After a refusal nothing is left to read, so every loop ends.
type translator struct {
	rest        string
	depth       int
	ignoresCase bool
	err         error
}

// translatePattern returns the pattern for regexp2 that matches what this one does in Oniguruma.
func translatePattern(pattern string) (string, error) {
	t := &translator{rest: pattern}
	flags := ""
	if t.ignoresCase = t.skips("(?i)"); t.ignoresCase {
		flags = "(?i)"
	}
	translated := t.alternatives()
	if t.rest != "" {
		t.refuse()
	}
	return flags + translated, t.err
}

// compile takes a pattern that is written for regexp2.
func compile(pattern string) (*regexp2.Regexp, error) {
	compiled, err := regexp2.Compile(pattern)
	if err != nil {
		return nil, fmt.Errorf("pattern is not supported (%v): %w", err, errors.ErrUnsupported)
	}
	return compiled, nil
}

func (t *translator) refuse() {
	if t.err == nil {
		t.err = fmt.Errorf("pattern is not supported at %.20q: %w", t.rest, errors.ErrUnsupported)
	}
	t.rest = ""
}

func (t *translator) skips(text string) (found bool) {
	t.rest, found = strings.CutPrefix(t.rest, text)
	return found
}

func (t *translator) takes(pattern *regexp.Regexp) string {
	match := pattern.FindString(t.rest)
	t.skips(match)
	return match
}

// nested reads the inside of a group or a class, and the bracket that closes it.
func (t *translator) nested(read func() string, closing string) (inside string) {
	if t.depth++; t.depth <= maxNesting {
		inside = read()
	}
	if t.depth--; !t.skips(closing) {
		t.refuse()
	}
	return inside
}

func (t *translator) alternatives() string {
	var translated strings.Builder
	for t.rest != "" && t.rest[0] != ')' {
		if t.skips("|") {
			translated.WriteString("|")
			continue
		}
		// In Oniguruma x{1,3}+ repeats x{1,3}, and x{2}? makes x{2} optional.
		piece := t.atom() + strings.Replace(t.takes(repetition), "{,", "{0,", 1)
		if again := t.takes(repetition); again != "" {
			piece = "(?:" + piece + ")" + strings.Replace(again, "{,", "{0,", 1)
		}
		translated.WriteString(piece)
	}
	return translated.String()
}

func (t *translator) atom() string {
	if start := t.takes(groupStart); start != "" {
		before := t.ignoresCase
		defer func() { t.ignoresCase = before }()
		if strings.HasSuffix(start, "i:") {
			t.ignoresCase = start == "(?i:"
		}
		return start + t.nested(t.alternatives, ")") + ")"
	}
	if t.skips("[") {
		return t.nested(t.class, "]")
	}
	for length := range min(2, len(t.rest)) {
		if translated, ok := outsideClasses[t.rest[:length+1]]; ok {
			t.rest = t.rest[length+1:]
			return translated
		}
	}
	if class := t.namedClass(); class != "" {
		return class
	}
	if repetition.MatchString(t.rest) || t.ignoresCase && ligature.MatchString(t.rest) {
		t.refuse()
	}
	return t.character()
}

// class reads what is between brackets, where && intersects, and a class may hold classes.
func (t *translator) class() string {
	isNegated := t.skips("^")
	if isNegated && t.ignoresCase {
		t.refuse()
	}
	class := t.union()
	for t.skips("&&") {
		class = "(?:(?=" + class + ")" + t.union() + ")"
	}
	if isNegated {
		return negated(class)
	}
	return class
}

func (t *translator) union() string {
	// What fits between one pair of brackets goes there, which is faster to match.
	var flat string
	var others []string
	for t.rest != "" && t.rest[0] != ']' && !strings.HasPrefix(t.rest, "&&") {
		member := t.member()
		if isFlat(member) {
			flat += member[1 : len(member)-1]
		} else {
			others = append(others, member)
		}
	}
	if flat != "" {
		others = append(others, "["+flat+"]")
	}
	if len(others) == 0 {
		t.refuse()
	}
	if len(others) == 1 {
		return others[0]
	}
	return "(?>" + strings.Join(others, "|") + ")"
}

func (t *translator) member() string {
	if posixClass.MatchString(t.rest) {
		t.refuse()
	}
	if t.skips("[") {
		return t.nested(t.class, "]")
	}
	class := t.namedClass()
	if class != "" {
		if t.seesRange() {
			t.refuse()
		}
		return class
	}
	if class = t.character(); t.seesRange() {
		if t.skips("-"); t.rest[0] == '[' {
			t.refuse()
		}
		class += "-" + t.character()
	}
	return "[" + class + "]"
}

func (t *translator) seesRange() bool {
	return len(t.rest) > 1 && t.rest[0] == '-' && t.rest[1] != ']' && !strings.HasPrefix(t.rest, "-&&")
}

func isFlat(class string) bool { return strings.HasPrefix(class, "[") && class[1] != '^' }

func negated(class string) string {
	if isFlat(class) {
		return "[^" + class[1:]
	}
	return `(?:(?!` + class + `)[\s\S])`
}

// namedClass reads an escape such as \s or \p{Han}, if one comes next.
func (t *translator) namedClass() string {
	if class, ok := namedClasses[t.rest[:min(2, len(t.rest))]]; ok {
		t.rest = t.rest[2:]
		return class
	}
	match := property.FindStringSubmatch(t.rest)
	if match == nil {
		return ""
	}
	if t.ignoresCase || !isKnownProperty(match[3]) {
		t.refuse()
	}
	if t.skips(match[0]); (match[1] == "P") != (match[2] == "^") {
		return `[\P{` + match[3] + `}]`
	}
	return `[\p{` + match[3] + `}]`
}

// isKnownProperty leaves out the names from POSIX, such as Punct, whose meanings differ.
func isKnownProperty(name string) bool {
	isLongCategory := unicode.CategoryAliases[name] != "" && unicode.IsUpper(rune(name[0]))
	return isLongCategory || unicode.Categories[name] != nil || unicode.Scripts[name] != nil || unicode.Properties[name] != nil ||
		slices.Contains([]string{"Emoji", "Extended_Pictographic"}, name)
}

// character reads one that stands for itself, and spells it so that it does so anywhere.
func (t *translator) character() string {
	r, size := utf8.DecodeRuneInString(t.rest)
	if match := codePoint.FindStringSubmatch(t.rest); match != nil {
		point, _ := strconv.ParseInt(match[1]+match[2]+match[3], 16, 32)
		r, size = rune(point), len(match[0])
	} else if r == '\\' {
		r, size = utf8.DecodeRuneInString(t.rest[1:])
		if control := strings.IndexRune("tnvfrae", r); control >= 0 {
			r = rune("\t\n\v\f\r\a\x1b"[control])
		} else if size == 0 || r < utf8.RuneSelf && unicode.In(r, unicode.L, unicode.N) {
			r = -1
		}
		size++
	}
	if !utf8.ValidRune(r) || t.ignoresCase && r >= utf8.RuneSelf && unicode.In(r, unicode.L, unicode.M) {
		t.refuse()
	}
	if t.rest = t.rest[min(size, len(t.rest)):]; r < utf8.RuneSelf {
		return fmt.Sprintf(`\x%02x`, r)
	}
	return string(r)
}
