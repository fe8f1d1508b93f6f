package text

import (
	"math/rand/v2"
	"strings"
	"testing"
)

func TestStopMatcherAgreesWithASearchOfTheWholeText(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	word := func(least, most int) (text string) {
		for range least + random.IntN(most-least+1) {
			text += []string{"a", "b", "Δ"}[random.IntN(3)]
		}
		return text
	}
	for range 2000 {
		matcher := stopMatcher{stops: []string{word(2, 7), word(1, 5), word(3, 4)}}
		text, shown := "", 0
		for len(text) < 30 && matcher.matched == "" {
			piece := word(0, 3)
			text, shown = text+piece, shown+matcher.feed(piece)
			matched, match, partial := "", len(text), len(text)
			for _, stop := range matcher.stops {
				for at := range len(text) {
					if strings.HasPrefix(text[at:], stop) {
						if match = min(match, at); matched == "" {
							matched = stop
						}
					} else if strings.HasPrefix(stop, text[at:]) {
						partial = min(partial, at)
					}
				}
			}
			if matched == "" {
				match = partial
			}
			if shown != match || matcher.matched != matched {
				t.Fatalf("%q in %q: showed %d and matched %q, want %d and %q", matcher.stops, text, shown, matcher.matched, match, matched)
			}
		}
	}
}

// The first stop strings rule out every place that the last one keeps open.
func BenchmarkStopMatcherWithMuchTextHeld(b *testing.B) {
	var matcher stopMatcher
	for letter := range 31 {
		matcher.stops = append(matcher.stops, "a"+strings.Repeat(string(rune('A'+letter)), 1023))
	}
	matcher.stops = append(matcher.stops, strings.Repeat("a", 1023)+"b")
	for b.Loop() {
		matcher.feed("a")
	}
}
