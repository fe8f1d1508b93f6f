package jinja

import (
	"os"
	"strings"
	"testing"
)

// FuzzTemplate looks for source that makes the package panic. The Python tests check the outputs.
func FuzzTemplate(f *testing.F) {
	seeds, err := os.ReadFile("../../../../../tests/go/jinja/rendered.txt")
	if err != nil {
		f.Fatal(err)
	}
	for line := range strings.Lines(string(seeds)) {
		f.Add(strings.ReplaceAll(line, "⏎", "\n"))
	}
	f.Fuzz(func(t *testing.T, source string) {
		template, err := Compile(source)
		if err != nil {
			return
		}
		if prompt, err := template.Render(map[string]any{"messages": list("a")}); err != nil && prompt != "" {
			t.Errorf("got both %q and %v", prompt, err)
		}
	})
}
