package chat_test

import (
	"errors"
	"fmt"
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
		{"{% set a = [] %}{% set b = a.append(a) %}{{ a | tojson }}", "levels in a value"},
		{strings.Repeat("a", 300_000), "bytes of source"},
	} {
		if _, err := renderSource(t, c[0]); !errors.Is(err, chat.ErrTemplateLimit) || !strings.Contains(err.Error(), c[1]) {
			t.Errorf("%.80s: got %v, want %s", c[0], err, c[1])
		}
	}
}

func TestEachStatedLimitIsTheRealOne(t *testing.T) {
	const valueBytes = 33_554_432
	sized := func(format string, less int) func(int) string {
		return func(size int) string { return fmt.Sprintf(format, size-less) }
	}
	for _, c := range []struct {
		unit   string
		limit  int
		source func(size int) string
	}{
		{"bytes of source", 256 << 10, func(size int) string { return strings.Repeat("a", size) }},
		{"bytes in the prompt", valueBytes, sized("a{{ 'a' * %d }}", 1)},
		{"bytes in a value", valueBytes, sized("{%% set x = 'a' * %d %%}", 0)},
		{"bytes in all", 32 * valueBytes, func(size int) string {
			return fmt.Sprintf("{%% set x = 'a' * %d %%}%s{%% set y = 'a' * %d %%}",
				valueBytes, strings.Repeat("{% set y = x %}", 31), size-32*valueBytes)
		}},
		{"numbers in a range", 100_000, sized("{{ range(%d) | length }}", 0)},
		{"steps", 5_000_000, func(size int) string {
			return strings.Repeat("{{ range(1000) | length }}", size/1000) + fmt.Sprintf("{{ range(%d) | length }}", size%1000)
		}},
		{"nested macro calls", 200, sized("{%% macro f(n) %%}{{ f(n - 1) if n else '' }}{%% endmacro %%}{{ f(%d) }}", 1)},
		{"levels in a value", 200, sized("{%% set n = namespace(v=1) %%}{%% for i in range(%d) %%}{%% set n.v = [n.v] %%}{%% endfor %%}", 0)},
		{"spaces of indent", 64, sized("{{ [1] | tojson(indent=%d) }}", 0)},
		{"spaces of indent", 64, sized("{{ [1] | tojson(indent=(' ' * %d)) }}", 0)},
	} {
		if _, err := renderSource(t, c.source(c.limit)); err != nil {
			t.Errorf("%d %s: %v", c.limit, c.unit, err)
		}
		if _, err := renderSource(t, c.source(c.limit+1)); !errors.Is(err, chat.ErrTemplateLimit) || !strings.Contains(err.Error(), c.unit) {
			t.Errorf("%d %s: got %v", c.limit+1, c.unit, err)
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
