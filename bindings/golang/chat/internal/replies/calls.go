package replies

import (
	"crypto/rand"
	"encoding/hex"
	"regexp"
	"strings"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/jsonvalue"
)

// Tools holds the schema of each offered tool's parameters, or nil, by the tool's name.
type Tools map[string]*jsonvalue.Object

// A Call is a whole tool call. Its arguments are a JSON object.
type Call struct{ ID, Name, Arguments string }

var markedOpening = regexp.MustCompile(`<|\[[A-Z_]+\]`)

// calls returns the calls that a field's value holds, or none unless it holds only calls.
func (t Tools) calls(f *field, opening string, value any) (calls []Call) {
	// After a marker it is a call even to a tool that does not exist: the caller should know.
	isSure := markedOpening.MatchString(opening)
	list, ok := value.([]any)
	if !ok {
		list = []any{value}
	}
	for _, each := range list {
		function, _ := each.(*jsonvalue.Object)
		id := ""
		if inner := jsonvalue.At[*jsonvalue.Object](function, "function"); inner != nil {
			function, id = inner, jsonvalue.At[string](function, "id")
		}
		name, hasName := jsonvalue.At[any](function, "name").(string)
		schema, isOffered := t[name]
		arguments := argumentsOf(function, isSure)
		if !hasName || arguments == nil || !isOffered && !isSure {
			return nil
		}
		if f.content.decidingGroup == "" {
			applyTypes(arguments, schema, f.content.kind == "json" || f.content.kind == "python-call-list")
		}
		if id == "" {
			id = newCallID()
		}
		calls = append(calls, Call{id, name, jsonvalue.Encode(arguments)})
	}
	return calls
}

func argumentsOf(function *jsonvalue.Object, isSure bool) *jsonvalue.Object {
	given, ok := function.Get("arguments")
	if !ok {
		given, _ = function.Get("parameters")
	}
	if given == nil && (isSure || len(function.Keys()) == 1) {
		return new(jsonvalue.Object)
	}
	if text, ok := given.(string); ok { // Some models quote them, as OpenAI's API does.
		given, _ = jsonvalue.Parse(text)
	}
	arguments, _ := given.(*jsonvalue.Object)
	return arguments
}

func newCallID() string {
	var random [5]byte
	rand.Read(random[:])
	return hex.EncodeToString(random[:])[:9] // Mistral's templates want nine characters.
}

// brackets follows one body's brackets and strings as it grows. It belongs to its [Parser].
type brackets struct {
	content   *content
	at, depth int
	// closing ends the string that is open, if one is.
	closing    string
	hasEscapes bool
}

// end returns where the brackets balance, or where a marker shows that they never will.
func (b *brackets) end(text string, isWhole bool) (end int, ok bool) {
	for b.at < len(text) {
		rest := text[b.at:]
		if b.closing != "" {
			switch {
			case b.hasEscapes && rest[0] == '\\':
				b.at += 2
			case strings.HasPrefix(rest, b.closing):
				b.at, b.closing = b.at+len(b.closing), ""
			case strings.HasPrefix(b.closing, rest):
				return 0, false
			default:
				b.at++
			}
			continue
		}
		if mayOpen := b.openQuote(rest); b.closing != "" {
			continue
		} else if mayOpen && !isWhole {
			return 0, false
		}
		switch b.at++; {
		case rest[0] == '"' || rest[0] == '\'' && !b.content.isPlainJSON():
			b.closing, b.hasEscapes = rest[:1], true
		case rest[0] == '<':
			return b.at - 1, true
		case rest[0] == '[' || rest[0] == '{':
			b.depth++
		case rest[0] == ']' || rest[0] == '}':
			if b.depth--; b.depth == 0 {
				return b.at, true
			}
		}
	}
	return 0, false
}

// openQuote enters a string that the format's own mark opens. It reports whether more text could.
func (b *brackets) openQuote(rest string) (mayOpen bool) {
	for _, q := range b.content.quotes {
		if strings.HasPrefix(q.opening, rest) && q.opening != rest {
			mayOpen = true
		} else if strings.HasPrefix(rest, q.opening) {
			b.at, b.closing, b.hasEscapes = b.at+len(q.opening), q.closing, false
			break
		}
	}
	return mayOpen
}
