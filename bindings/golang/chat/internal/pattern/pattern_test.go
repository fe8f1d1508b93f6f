package pattern_test

import (
	"fmt"
	"math/rand/v2"
	"regexp"
	"strings"
	"testing"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/pattern"
)

func compile(t *testing.T, source string) *pattern.Pattern {
	t.Helper()
	compiled, err := pattern.Compile(source)
	if err != nil {
		t.Fatalf("%s: %v", source, err)
	}
	return compiled
}

// search returns the first match's bounds. It gives the scanner a character whenever that waits.
func search(scanner *pattern.Scanner, compiled *pattern.Pattern, rest []rune) []int {
	for at := 0; ; {
		switch end := scanner.Match(compiled, at); {
		case end >= 0:
			return []int{at, end}
		case end == pattern.NoMatch && at < len(scanner.Text()):
			at = compiled.First.Next(scanner.Text(), at+1)
		case scanner.IsWhole:
			return nil
		case len(rest) == 0:
			scanner.IsWhole = true
		default:
			scanner.Extend(string(rest[0]))
			rest = rest[1:]
		}
	}
}

func find(t *testing.T, source, text string) []int {
	t.Helper()
	compiled := compile(t, source)
	whole, growing := search(pattern.NewScanner(text, true), compiled, nil), search(pattern.NewScanner("", false), compiled, []rune(text))
	if fmt.Sprint(whole) != fmt.Sprint(growing) {
		t.Fatalf("%s in %q: %v whole, and %v in pieces", source, text, whole, growing)
	}
	return whole
}

// Each answer is that of Python's re.
func TestPythonsSyntax(t *testing.T) {
	for _, c := range [][3]string{
		{`a\Z`, "a\n", "[]"},
		{`\s+`, "a\u00a0\x1cb", "[1 4]"},
		{`[^\S\n]+`, "\n \u2003\n", "[1 5]"},
		{`\w+`, "-né_٣.", "[1 7]"},
		{`\u00e9\｜[[$]{,2}`, "é｜[$[", "[0 7]"},
		{`(?=[\s\S]*?</t>)b`, "ab\n</t>", "[1 2]"},
		{`(?:(?!ab).)+`, "abcab", "[1 3]"},
		{`(?=a(?!b))(?=.c).`, "abac", "[2 3]"},
	} {
		if got := fmt.Sprint(find(t, c[0], c[1])); got != c[2] {
			t.Errorf("%s in %q: got %s, want %s", c[0], c[1], got, c[2])
		}
	}
}

func TestRandomPatternsMatchAsInPackageRegexp(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	pick := func(from ...string) string { return from[random.IntN(len(from))] }
	for range 2000 {
		var source, text string
		for range 1 + random.IntN(4) {
			source += pick("a", "b", "é", ".", "[^a]", "(a|ab)", "(?:b+a|é)") + pick("", "", "?", "*", "+", "*?", "{2}") + pick("", "", "", "|")
		}
		for range random.IntN(8) {
			text += pick("a", "b", "é")
		}
		if got, want := find(t, source, text), regexp.MustCompile(source).FindStringIndex(text); fmt.Sprint(got) != fmt.Sprint(want) {
			t.Fatalf("%s in %q: got %v, want %v", source, text, got, want)
		}
	}
}

func TestAMatchAtTheAnchorIsFoundThoughThatPlaceHasFailed(t *testing.T) {
	compiled, scanner := compile(t, `(?:x|\G)(?P<name>a)`), pattern.NewScanner("ba", true)
	if end := scanner.Match(compiled, 1); end != pattern.NoMatch {
		t.Errorf("away from the anchor, got %d", end)
	}
	if scanner.Anchor = 1; scanner.Match(compiled, 1) != 2 || scanner.Groups(compiled)["name"] != "a" {
		t.Errorf("at the anchor, got %d", scanner.Match(compiled, 1))
	}
}

func TestOnlyLiteralsSpellAMarker(t *testing.T) {
	compiled := compile(t, `<(?:a|b)>\s*<[cd]>(?=<e>)(?!<f>)`)
	for marker, want := range map[string]bool{"<a>": true, "<b><": true, "<e>": true, "<c>": false, "<ab>": false} {
		if compiled.Spells(marker) != want {
			t.Errorf("%s: want %v", marker, want)
		}
	}
}

// With plain backtracking, or a fresh start for each piece, these would take hours.
func TestNoPatternRunsAway(t *testing.T) {
	for _, source := range []string{`(a+)+b`, `(?:a|a)*b`, `(?=.*?b)`, `(?:(?=.*\Z).)*b`, `(?:(?!.*b).)*c`} {
		if found := find(t, source, strings.Repeat("a", 1<<17)); found != nil {
			t.Errorf("%s matched at %v", source, found)
		}
	}
}

func TestTheLimitOnAPatternsSizeIsTheRealOne(t *testing.T) {
	compile(t, `a{1000}b{998}`)
	if _, err := pattern.Compile(`a{1000}b{999}`); err == nil || !strings.Contains(err.Error(), "too many parts") {
		t.Errorf("got %v", err)
	}
}
