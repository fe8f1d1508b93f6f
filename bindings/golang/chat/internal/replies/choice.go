package replies

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/jsonvalue"
	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

// A Model is what is known of how one model writes its replies, by one chat template. It learns each
// thing on first use, and is safe for concurrent use.
type Model struct {
	tokenizer *tokenizer.Tokenizer
	render    Render
	// own is the checkpoint's response_template, or why there is none.
	own    func() (*Entry, error)
	probed func() (tools, reasoning *Entry)
	// formats holds a *markedFormat for each recipe. The table bounds how many there are.
	formats sync.Map
	// spellings holds a forcing.Spelling for each pair of entries.
	spellings sync.Map
}

type markedFormat struct {
	*format
	markers []uint32
}

// NewModel does no work yet.
func NewModel(t *tokenizer.Tokenizer, render Render) *Model {
	return &Model{
		tokenizer: t,
		render:    render,
		own:       sync.OnceValues(func() (*Entry, error) { return ownEntry(t) }),
		probed: sync.OnceValues(func() (*Entry, *Entry) {
			tools := render.findTools()
			return tools, render.findReasoning(tools)
		}),
	}
}

func ownEntry(t *tokenizer.Tokenizer) (*Entry, error) {
	if t.ResponseTemplate() == "" {
		return nil, errors.New("the model's tokenizer_config.json has no response_template")
	}
	own, err := parseEntry(ownName, t.ResponseTemplate())
	if err != nil {
		err = fmt.Errorf("the model's response_template is unusable: %w", err)
		slog.Warn("chat: " + err.Error() + ". The chat template is used instead")
	}
	return own, err
}

// A Choice is the entries by which a model writes its calls and its reasoning.
type Choice struct {
	Tools, Reasoning *Entry
	// KnowsCalls is false if Tools is the default entry for want of a better one.
	KnowsCalls bool

	model *Model
	// Where the caller named no parser, the default entry's fields count as well.
	guessedTools, guessedReasoning bool
}

// Choose goes by the parsers' names, else by the checkpoint's own format, else by what the chat
// template writes for a probe. A name may be empty.
func (m *Model) Choose(toolParser, reasoningParser string) (Choice, error) {
	namedTools, toolsErr := m.named("WithToolParser", "tool_parsers", toolParser, callsRole)
	namedReasoning, reasoningErr := m.named("WithReasoningParser", "reasoning_parsers", reasoningParser, reasoningRole)
	if err := cmp.Or(toolsErr, reasoningErr); err != nil {
		return Choice{}, err
	}
	own, _ := m.own()
	tools, reasoning := cmp.Or(namedTools, own.ifItHas(callsRole)), cmp.Or(namedReasoning, own.ifItHas(reasoningRole))
	if tools == nil || reasoning == nil {
		probedTools, probedReasoning := m.probed()
		tools = cmp.Or(tools, probedTools, namedReasoning.ifItHas(callsRole))
		reasoning = cmp.Or(reasoning, probedReasoning, tools.ifItHas(reasoningRole))
	}
	return Choice{
		Tools: cmp.Or(tools, defaultEntry()), Reasoning: cmp.Or(reasoning, own, defaultEntry()), KnowsCalls: tools != nil,
		model: m, guessedTools: toolParser == "", guessedReasoning: reasoningParser == "",
	}, nil
}

// named returns the entry that lists name under key, or nil for no name.
func (m *Model) named(option, key, name string, wanted role) (*Entry, error) {
	switch name {
	case "":
		return nil, nil
	case ownName:
		own, err := m.own()
		if own.ifItHas(wanted) == nil {
			return nil, fmt.Errorf("%s(%q) cannot be used: %w", option, name, cmp.Or(err, errors.New("the model's response_template has no field for it")))
		}
		return own, nil
	}
	known := []string{ownName}
	for _, entry := range entries() {
		for _, each := range jsonvalue.At[[]any](entry.Row, key) {
			if known = append(known, each.(string)); each == name {
				return entry, nil
			}
		}
	}
	slices.Sort(known)
	return nil, fmt.Errorf("%s takes one of %s, got %.80q", option, strings.Join(known, ", "), name)
}

// A Reading is how the samples of one request are parsed.
type Reading struct {
	// Markers are the special tokens that must stay in the text.
	Markers []uint32
	// OpensThinking says that the prompt has opened a thinking block.
	OpensThinking bool

	format *format
	tools  Tools
	tail   string
}

// After returns the reading of what follows a prompt, whose end may be a prefill. forcesList says
// that a constraint has the model write its calls as a JSON list.
func (c Choice) After(prompt, prefill string, tools Tools, forcesList bool) Reading {
	made := recipe{reasoning: c.Reasoning, lenientReasoning: c.guessedReasoning}
	if len(tools) > 0 {
		made.tools, made.lenientCalls = c.Tools, forcesList || c.guessedTools
	}
	known := c.model.format(made)
	tail := known.tail(prompt, prefill)
	// A checkpoint's anchor may take in the tag, and then the tail does not show it.
	opensThinking := newParser(known.format, tools, tail+".", false).isThinking() || strings.HasSuffix(trimRight(prompt), "<think>")
	return Reading{known.markers, opensThinking, known.format, tools, tail}
}

func (m *Model) format(made recipe) *markedFormat {
	known, ok := m.formats.Load(made)
	if !ok {
		fresh := made.format()
		markers := slices.DeleteFunc(m.tokenizer.SpecialTokenIDs(), func(id uint32) bool {
			return !fresh.spells(m.tokenizer.NewDecoder(false).Push(id))
		})
		known, _ = m.formats.LoadOrStore(made, &markedFormat{fresh, markers})
	}
	return known.(*markedFormat)
}

// NewParser starts one sample. requiresReasoning says that it begins inside a thinking block.
func (r Reading) NewParser(requiresReasoning bool) *Parser {
	return newParser(r.format, r.tools, r.tail, requiresReasoning || r.OpensThinking)
}
