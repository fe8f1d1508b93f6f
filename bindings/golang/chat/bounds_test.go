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
		{repeat("[1]", "n.v | map('int') | map('int') | map('int')"), "levels in a value"},
		{"{{ 'a' * 10**10 }}", "bytes in a value"},
		{"{{ [1] * 10**10 }}", "bytes in a value"},
		{"{{ ('a' * 99999) | replace('a', 'b' * 99999) }}", "bytes in a value"},
		{"{{ range(99999) | join('b' * 99999) }}", "bytes in a value"},
		{"{{ ('a\\n' * 99999) | indent(99999) }}", "bytes in a value"},
		{"{{ range(99999) | list | tojson(separators=('b' * 99999, ':')) }}", "bytes in a value"},
		{"{{ ('{0}' * 99999).format('b' * 99999) }}", "bytes in a value"},
		{"{% set s = 'a' * 999999 %}{% for i in range(99999) if 'b' in s %}{% endfor %}", "steps"},
		{strings.Repeat("a", 300_000), "bytes of source"},
		{"{% set n = namespace(v=[1]) %}{% for i in range(999) %}" +
			"{% set n.v = [namespace(v=n.v)] | map(attribute='v') | map('first') %}{% endfor %}{{ n.v | first }}", "levels in a value"},
	} {
		if _, err := renderSource(t, c[0]); !errors.Is(err, chat.ErrTemplateLimit) || !strings.Contains(err.Error(), c[1]) {
			t.Errorf("%.80s: got %v, want %s", c[0], err, c[1])
		}
	}
}

func TestReadingALargeArgumentCostsSteps(t *testing.T) {
	// This leaves fewer steps than reading s once takes.
	const start = "{% set s = 'a' * 999999 %}{% set big = s * 30 %}{% for i in range(170) if 'a' in big %}{% endfor %}" +
		"{% for i in range(19) if 'a' in s %}{% endfor %}"
	if _, err := renderSource(t, start+"{{ {}['a'] }}"); err != nil {
		t.Fatal(err)
	}
	for _, use := range []string{
		"{}[s]", "{}.get(s)", "s in {}", "'a'.rsplit(s)", "'a'.rpartition(s)", "'a' | replace([s], '')",
		"[s] | wordcount", "[] | join([s])", "[] | map(attribute=s) | list",
	} {
		if _, err := renderSource(t, start+"{{ "+use+" }}"); !errors.Is(err, chat.ErrTemplateLimit) {
			t.Errorf("%s: got %v", use, err)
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
				valueBytes, strings.Repeat("{% set y = x + '' %}", 31), size-32*valueBytes)
		}},
		{"numbers in a range", 100_000, sized("{{ range(%d) | length }}", 0)},
		{"steps", 5_000_000, func(size int) string {
			return strings.Repeat("{{ range(1000) | length }}", size/1000) + fmt.Sprintf("{{ range(%d) | length }}", size%1000)
		}},
		{"nested macro calls", 200, sized("{%% macro f(n) %%}{{ f(n - 1) if n else '' }}{%% endmacro %%}{{ f(%d) }}", 1)},
		{"levels in a value", 200, sized("{%% set n = namespace(v=1) %%}{%% for i in range(%d) %%}{%% set n.v = [n.v] %%}{%% endfor %%}", 0)},
		{"nested blocks", 200, func(size int) string {
			return strings.Repeat("{% if 1 %}", size) + strings.Repeat("{% endif %}", size)
		}},
		{"tokens in a tag", 4096, func(size int) string { return "{{ " + strings.Repeat("-", size-1) + "1 }}" }},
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

// Writing such a value would overflow the stack, which no program survives.
func TestAValueThatHoldsItselfIsNeverWritten(t *testing.T) {
	for source, want := range map[string]string{
		"{% set n = namespace() %}{% set n.v = n %}{{ n }}":              "the text of a namespace",
		"{% set n = namespace() %}{% set n.v = [n] %}{{ n.v | tojson }}": "cannot be written as JSON",
		"{% set a = [] %}{% set b = a.append(a) %}{{ a | tojson }}":      "may not call append",
	} {
		if _, err := renderSource(t, source); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", source, err, want)
		}
	}
}

// Python refuses these too. To go on would overflow the stack.
func TestASequenceThatReadsItselfIsAnError(t *testing.T) {
	for _, source := range []string{
		"{% set n = namespace() %}{% set n.v = ([n] * 999999) | map(attribute='v') | map('first')" +
			strings.Repeat(" | select", 50) + " %}{{ n.v | first }}",
		"{% set n = namespace() %}{% for x in 'abcd' if n.v is undefined or n.v.last %}{% set n.v = loop %}{% endfor %}",
	} {
		if _, err := renderSource(t, source); err == nil || !strings.Contains(err.Error(), "reads itself") {
			t.Errorf("%.120s: got %v", source, err)
		}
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
