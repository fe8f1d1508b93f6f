package chat

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"strings"

	"github.com/ardanlabs/jinja"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

// A Template renders prompts as transformers' apply_chat_template does. It is safe for concurrent use.
type Template struct {
	plain, withTools *program
	globals          map[string]jinja.Value
	contentAsParts   bool
}

type program struct {
	*jinja.Template
	literalBytes int
}

// NewTemplate compiles the chat template that came with t.
func NewTemplate(t *tokenizer.Tokenizer) (template *Template, err error) {
	sources := t.ChatTemplates()
	if sources["default"] == "" {
		return nil, fmt.Errorf("chat: the model has no chat template: %w", errors.ErrUnsupported)
	}
	template = &Template{globals: map[string]jinja.Value{
		"add_generation_prompt": jinja.NewBool(true),
		"documents":             jinja.None(),
		ownFilter + "tojson":    jinja.NewCallable("tojson", measured(toJSONFilter)),
		ownFilter + "string":    jinja.NewCallable("string", measured(stringFilter)),
		ownFilter + "trim":      jinja.NewCallable("trim", measured(trimFilter)),
	}}
	for name, token := range t.NamedTokens() {
		template.globals[name] = jinja.NewString(token)
	}
	template.plain, err = compile(sources["default"])
	if template.withTools = template.plain; err == nil && sources["tool_use"] != "" {
		template.withTools, err = compile(sources["tool_use"])
	}
	if err != nil {
		return nil, fmt.Errorf("chat: the model's template is invalid: %w", err)
	}
	if !template.showsContent() { // A template that expects parts may drop a string unnoticed.
		template.contentAsParts = true
		template.contentAsParts = template.showsContent()
	}
	return template, nil
}

// Render returns the prompt for the assistant's next turn. Encode it without adding special tokens.
//
// A conversation that is malformed, or that the template refuses, is [scheduler.ErrInvalidRequest].
// A tool that the template leaves out is [errors.ErrUnsupported], and a template that runs away
// is [ErrTemplateLimit].
func (t *Template) Render(conversation Conversation) (string, error) {
	given, toolNames, err := conversation.values(t.contentAsParts)
	if err != nil {
		return "", fmt.Errorf("%w: %w", scheduler.ErrInvalidRequest, err)
	}
	values, template := maps.Clone(t.globals), t.plain
	maps.Copy(values, given)
	if len(conversation.Tools) > 0 {
		template = t.withTools
	}
	prompt, err := render(template, values)
	if errors.Is(err, ErrTemplateLimit) {
		return "", fmt.Errorf("chat: %w", err)
	}
	if err != nil {
		return "", fmt.Errorf("%w: the chat template refuses these messages: %w", scheduler.ErrInvalidRequest, err)
	}
	if len(toolNames) == 0 {
		return prompt, nil
	}
	values["tools"] = jinja.None() // A message may hold a tool's name too.
	bare, _ := render(t.plain, values)
	for _, name := range toolNames {
		if prompt == bare || !strings.Contains(prompt, name) {
			return "", fmt.Errorf("chat: the model's template leaves out the tool %q: %w", name, errors.ErrUnsupported)
		}
	}
	return prompt, nil
}

func (t *Template) showsContent() bool {
	const probe = "Zq7probe"
	prompt, _ := t.Render(Conversation{Messages: []Message{{Role: "user", Content: probe}}})
	return strings.Contains(prompt, probe)
}

// The library's filters cannot be replaced, but it looks for unknown ones among the variables. So
// those that differ from Python's are renamed in the source, with this prefix.
const (
	ownFilter = "python_"
	literal   = `'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"`
)

var (
	tagPattern    = regexp.MustCompile(`(?s)\{#.*?#\}|\{%[-+]?\s*raw\b.*?endraw\s*[-+]?%\}|\{%(?:` + literal + `|[^'"])*?%\}|\{\{` + balanced(8) + `\}\}`)
	filterPattern = regexp.MustCompile(`(?s)` + literal + `|\|\s*(?:tojson|string|trim)\b`)
	// A filter that map() names cannot be renamed, and the library's strftime_now knows no flags.
	wrongPattern = regexp.MustCompile(`\bmap\(\s*['"](?:tojson|string|trim)['"]|strftime_now\([^)]*%-`)
)

// balanced is a pattern for code whose braces nest at most depth deep.
func balanced(depth int) string {
	if depth == 0 {
		return `(?:` + literal + `|[^'"{}])*`
	}
	return `(?:` + literal + `|[^'"{}]|\{` + balanced(depth-1) + `\})*`
}

func compile(source string) (*program, error) {
	if b := new(budget); !b.limit(len(source), maxSourceBytes, "bytes of source") {
		return nil, b.err
	}
	for _, tag := range tagPattern.FindAllString(source, -1) {
		if wrong := wrongPattern.FindString(tag); wrong != "" && !strings.HasPrefix(tag, "{#") {
			return nil, fmt.Errorf("%q would not render as in Python: %w", wrong, errors.ErrUnsupported)
		}
	}
	// Jinja reads every line ending as \n, and drops the last.
	source = strings.TrimSuffix(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(source), "\n")
	var refusal error
	compiled, err := jinja.Compile(tagPattern.ReplaceAllStringFunc(source, func(tag string) string {
		tag, err := meter(tag)
		refusal = cmp.Or(refusal, err)
		return filterPattern.ReplaceAllStringFunc(tag, func(match string) string {
			if name, ok := strings.CutPrefix(match, "|"); ok {
				return "| " + ownFilter + strings.TrimSpace(name)
			}
			return match
		})
	}))
	return &program{compiled, len(strings.TrimSpace(tagPattern.ReplaceAllString(source, "")))}, cmp.Or(refusal, err)
}

func render(template *program, values map[string]jinja.Value) (prompt string, err error) {
	defer func() { // The library panics on some operands, as the budget does.
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%v", cause)
		}
	}()
	spent := &budget{stepBytes: template.literalBytes}
	spent.install(values)
	prompt, err = template.RenderValues(values)
	if !spent.limit(len(prompt), maxValueBytes, "bytes in the prompt") {
		return "", spent.err
	}
	return prompt, err
}
