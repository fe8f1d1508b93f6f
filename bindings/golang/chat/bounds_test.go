package chat_test

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"example.com/sglang-scheduler/bindings/golang/chat"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

func renderSource(t *testing.T, source string) (string, error) {
	folder := t.TempDir()
	for name, content := range map[string]string{"tokenizer.json": testserver.TokenizerFiles()["tokenizer.json"], "chat_template.jinja": source} {
		if err := os.WriteFile(filepath.Join(folder, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	loaded, err := tokenizer.Load(folder)
	if err != nil {
		t.Fatal(err)
	}
	template, err := chat.NewTemplate(loaded)
	if err != nil {
		return "", err
	}
	return template.Render(chat.Conversation{Messages: hello})
}

func TestARunawayTemplateIsStopped(t *testing.T) {
	repeat := func(start, step string) string {
		return "{% set n = namespace(v=" + start + ") %}{% for i in range(99) %}{% set n.v = " + step + " %}{% endfor %}"
	}
	for _, c := range [][2]string{
		{"{{ 'a' * 10000000000 }}", "bytes in a value"},
		{"{{ range(10000000000) }}", "numbers in a range"},
		{"{% for a in range(99999) %}{% if range(99999) %}{% endif %}{% endfor %}", "steps"},
		{"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nested macro calls"},
		{"{% macro f(n, s='a') %}{{ f(n, s ~ s) }}{% endmacro %}{{ f(1) }}", "bytes in a value"},
		{repeat("'a'", "n.v ~ n.v"), "bytes in a value"},
		{repeat("[]", "[n.v, n.v]"), "bytes in a value"},
		{repeat("1", "n"), "levels in a value"},
		{strings.Repeat("a", 300_000), "bytes of source"},
	} {
		if _, err := renderSource(t, c[0]); !errors.Is(err, chat.ErrTemplateLimit) || !strings.Contains(err.Error(), c[1]) {
			t.Errorf("%.80s: got %v, want %s", c[0], err, c[1])
		}
	}
}

func TestAProductThatCannotBeBoundedIsRefused(t *testing.T) {
	if _, err := renderSource(t, "{{ 'a' * 10**10 }}"); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("got %v", err)
	}
}

func TestBracesInsideATagDoNotEndIt(t *testing.T) {
	got, err := renderSource(t, "{% set d = {'a': {'b': 1}} %}{{ d.a.b }}}{{ {'a': {'b': '}}'} }.a.b }}{% raw %}{{ a * b }}{% endraw %}")
	if want := "1}}}{{ a * b }}"; got != want || err != nil {
		t.Errorf("got %q, %v, want %q", got, err, want)
	}
}

func TestTheBudgetChangesNoOutput(t *testing.T) {
	got, err := renderSource(t, "{% macro f(n) -%}\n {{ '-' * (n + 1) }} \n{%- endmacro %}\n"+
		"{% for i in range(4, 0, -2) %}\n{{ f(i) }}{{ 1 + i * 2 }}*{{ 'a*b' if i > 2 }}\n  {% endfor %}")
	if want := "-----9*a*b\n---5*\n"; got != want || err != nil {
		t.Errorf("got %q, %v, want %q", got, err, want)
	}
}
