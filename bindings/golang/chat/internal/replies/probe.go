package replies

import (
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/jsonvalue"
)

// These unlikely words make up the probe.
const (
	probeQuestion  = "Zq7ask"
	probeThought   = "Zq7thought"
	probeAnswer    = "Zq7answer"
	probeTool      = "probe_tool"
	probeArguments = `{"a_key": "Zq7 one", "b_key": "Zq7 two", "c_key": 7}`
	probeSchema    = `{"type": "object", "properties": {"a_key": {"type": "string", "description": "A value."},
		"b_key": {"type": "string", "description": "A value."}, "c_key": {"type": "integer", "description": "A value."}},
		"required": ["a_key", "b_key", "c_key"]}`
	probeDefinition = `{"type": "function", "function": {"name": "` + probeTool + `", "description": "Try.", "parameters": ` + probeSchema + `}}`
)

var (
	// Mistral wants ids of nine characters, and Kimi writes the id in place of the name.
	probeIDs = []string{"call0000", "functions." + probeTool + ":"}

	openMarker = regexp.MustCompile(`[<\[][^<>\[\]\s]*$`)
	closingTag = regexp.MustCompile(`^</[^<>]*>`)
	lastMarker = regexp.MustCompile(`<[^<>]*>$`)
)

// A Render has the chat template write a user's question, and then the answer, or the generation
// prompt if that is nil. tool is the definition of the one tool that is offered, or empty.
type Render func(question string, answer *Delta, tool string) (string, error)

// A turn is what a template writes for the assistant, and what it has written before that.
type turn struct{ prompt, reply, stop string }

// findTools returns the entry that reads the template's calls, or one derived from them, or nil.
func (render Render) findTools() *Entry {
	one, ok := render.calls(1)
	if !ok {
		return nil
	}
	leftover := func(entry *Entry) (int, bool) {
		read := one.read(recipe{tools: entry, reasoning: entry, lenientReasoning: true})
		isRight := len(read.Calls) == 1 && read.Calls[0].Name == probeTool && areProbeArguments(read.Calls[0].Arguments)
		return utf8.RuneCountInString(trim(read.Text)), isRight
	}
	return best(entries(), callsRole, leftover, func() map[string]any {
		two, _ := render.calls(2)
		return deriveCalls(one.reply, two.reply)
	})
}

// findReasoning returns the entry that reads the template's thoughts, or nil. It tries tools first.
func (render Render) findReasoning(tools *Entry) *Entry {
	written, ok := render.turn(Delta{Text: probeAnswer, Reasoning: probeThought}, "")
	if !ok || !strings.Contains(written.reply, probeThought) {
		return nil
	}
	leftover := func(entry *Entry) (int, bool) {
		read := written.read(recipe{reasoning: entry})
		isRight := read.Reasoning == probeThought && strings.Contains(read.Text, probeAnswer)
		return utf8.RuneCountInString(trim(read.Text)) - len(probeAnswer), isRight
	}
	return best(slices.Concat([]*Entry{tools}, entries()), reasoningRole, leftover, func() map[string]any {
		return deriveThinking(written.prompt + written.reply)
	})
}

// best returns the first entry that reads the probe and leaves the least markup in the text.
func best(candidates []*Entry, wanted role, leftover func(*Entry) (int, bool), derive func() map[string]any) (found *Entry) {
	least := 0
	isPerfect := func(entry *Entry) bool {
		if entry.ifItHas(wanted) != nil {
			if left, ok := leftover(entry); ok && (found == nil || left < least) {
				found, least = entry, left
			}
		}
		return found != nil && least == 0
	}
	if !slices.ContainsFunc(candidates, isPerfect) {
		isPerfect(derivedEntry(wanted, derive()))
	}
	return found
}

// derivedEntry returns nil if there is no field, or if its patterns are too large.
func derivedEntry(wanted role, derived map[string]any) *Entry {
	spec, _ := json.Marshal(derived) // It holds only strings and booleans.
	name := map[role]string{callsRole: "tool_calls", reasoningRole: "thinking"}[wanted]
	const template = `{"start_anchor_pattern": "", "fields": {%q: %s, "content": {"content_args": {"strip": false}}}}`
	entry, _ := parseEntry("derived", fmt.Sprintf(template, name, spec))
	return entry
}

func areProbeArguments(text string) bool {
	var given, wanted map[string]any
	json.Unmarshal([]byte(probeArguments), &wanted)
	return json.Unmarshal([]byte(text), &given) == nil && maps.Equal(wanted, given)
}

func (t turn) read(made recipe) Delta {
	schema, _ := jsonvalue.Parse(probeSchema)
	known := made.format()
	return newParser(known, Tools{probeTool: schema.(*jsonvalue.Object)}, known.tail(t.prompt, ""), false).Finish(t.reply, t.stop)
}

// calls returns the turn in which the template writes so many calls, if it does.
func (render Render) calls(count int) (turn, bool) {
	for _, prefix := range probeIDs {
		var answer Delta
		for i := range count {
			answer.Calls = append(answer.Calls, Call{fmt.Sprint(prefix, i+1), probeTool, probeArguments})
		}
		if written, ok := render.turn(answer, probeDefinition); ok && strings.Contains(written.reply, probeTool) {
			return written, true
		}
	}
	return turn{}, false
}

func (render Render) turn(answer Delta, tool string) (_ turn, ok bool) {
	ok = true
	written := func(answer *Delta) string {
		text, err := render(probeQuestion, answer, tool)
		ok = ok && err == nil
		return afterLast(text, probeQuestion)
	}
	prompt, whole, plain := written(nil), trimRight(written(&answer)), written(&Delta{Text: probeAnswer})
	shared := string([]rune(prompt)[:sharedLength([]rune(prompt), []rune(whole))])
	if shared != prompt { // The prompt opens a thought, say, that the finished turn lacks.
		shared = openMarker.ReplaceAllString(shared, "")
		shared += closingTag.FindString(strings.TrimPrefix(whole, shared)) // GLM marks the lack with this.
	}
	reply, ending := strings.TrimPrefix(whole, shared), trim(afterLast(plain, probeAnswer))
	if !strings.HasSuffix(reply, ending) { // A call may end in a stop token of its own.
		ending = lastMarker.FindString(reply)
	}
	return turn{shared, strings.TrimSuffix(reply, ending), ending}, ok
}

// afterLast returns what follows the last word in text, or all of text if it has none.
func afterLast(text, word string) string {
	parts := strings.Split(text, word)
	return parts[len(parts)-1]
}

func sharedLength[T comparable](a, b []T) (length int) {
	for length < min(len(a), len(b)) && a[length] == b[length] {
		length++
	}
	return length
}
