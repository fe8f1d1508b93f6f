package replies

import (
	"cmp"
	"encoding/json"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/forcing"
	"example.com/sglang-scheduler/bindings/golang/chat/internal/jsonvalue"
)

var (
	anyMarker    = regexp.MustCompile(markerSource)
	tagStart     = regexp.MustCompile(`[<\[][^<\[]*$`)
	probeTags    = regexp.MustCompile(`(?s)^(.*?)a_key(.*?)Zq7 one(.*?)b_key.*?Zq7 two.*?c_key(.*?)7`)
	fixedPattern = regexp.MustCompile(`^(?:[^\\.*+?()|\[\]{}^$]|\\[^\w\n])+$`)
	escaped      = regexp.MustCompile(`\\(.)`)
)

// Spelling returns how to write calls that the choice reads. The template's way outranks the table's.
func (c Choice) Spelling() forcing.Spelling {
	key := [2]*Entry{c.Tools, c.Reasoning}
	known, ok := c.model.spellings.Load(key)
	if !ok {
		known, _ = c.model.spellings.LoadOrStore(key, c.findSpelling())
	}
	return known.(forcing.Spelling)
}

// Thoughts returns the opener, the closer and any next header of each thinking block that the model may write.
func (c Choice) Thoughts() [][3]string {
	return slices.Concat(c.Reasoning.thoughts(), defaultEntry().thoughts())
}

// OpenThought returns the prompt's end if that has opened a thinking block, and else "".
func (r Reading) OpenThought() string {
	if !r.OpensThinking {
		return ""
	}
	return cmp.Or(r.tail, "<think>")
}

func (e *Entry) spelling() (spelling forcing.Spelling) {
	json.Unmarshal([]byte(jsonvalue.Encode(jsonvalue.At[any](e.Row, "forced"))), &spelling)
	return spelling
}

// thoughts returns the entry's blocks whose delimiters are fixed strings.
func (e *Entry) thoughts() [][3]string {
	pairs := e.spelling().Thoughts
	if pairs != nil {
		return pairs
	}
	template := jsonvalue.At[*jsonvalue.Object](e.Row, "response_template")
	for name, spec := range jsonvalue.At[*jsonvalue.Object](template, "fields").All() {
		block, _ := spec.(*jsonvalue.Object)
		pair := [3]string{fixed(block, "open"), fixed(block, "close")}
		if (strings.HasPrefix(name, "thinking") || strings.HasPrefix(name, "reasoning")) && pair[0] != "" && pair[1] != "" {
			pairs = append(pairs, pair)
		}
	}
	return pairs
}

// fixed returns a delimiter's text, or "" if it has none or several.
func fixed(field *jsonvalue.Object, key string) string {
	pattern := fixedPattern.FindString(jsonvalue.At[string](field, key+"_pattern"))
	return cmp.Or(jsonvalue.At[string](field, key), escaped.ReplaceAllString(pattern, "$1"))
}

func (c Choice) findSpelling() forcing.Spelling {
	listed := c.Tools.spelling()
	one, ok := c.model.render.calls(1)
	isMissing := func(marker string) bool {
		return !strings.Contains(marker, "{") && !strings.Contains(one.reply, marker)
	}
	// A marker after the arguments may have been taken for the stop token.
	head, _, _ := strings.Cut(listed.Call, "{arguments}")
	if !ok || listed.Call != "" && !slices.ContainsFunc(anyMarker.FindAllString(listed.Open+head, -1), isMissing) {
		return listed
	}
	reply := one.reply
	for _, pair := range c.Thoughts() {
		reply = afterLast(reply, pair[1]) // A template may write an empty thought first.
	}
	isRead := func(reply string, count int) bool {
		read := turn{reply: reply, stop: one.stop}.read(recipe{tools: c.Tools, reasoning: c.Tools})
		isWrong := func(call Call) bool { return call.Name != probeTool || !areProbeArguments(call.Arguments) }
		return trim(read.Text) == "" && len(read.Calls) == count && !slices.ContainsFunc(read.Calls, isWrong) &&
			(count == 1 || read.Calls[0].ID != read.Calls[1].ID)
	}
	start, end, found := spelledCall(reply)
	if found.Call == "" || !isRead(reply, 1) {
		return listed
	}
	found.Open, found.Close = strings.TrimLeft(reply[:start], "\n"), trimRight(reply[end:])
	two, _ := c.model.render.calls(2)
	_, firstEnd, first := spelledCall(two.reply)
	if gap, _, second := spelledCall(two.reply[firstEnd:]); first.Call != "" && second.Call != "" {
		separator, call := two.reply[firstEnd:firstEnd+gap], reply[start:end]
		if isRead(found.Open+call+separator+call+found.Close, 2) {
			found.Separator = &separator
		}
	}
	return found
}

// spelledCall returns where the first call's name starts and its arguments end, and their spelling,
// which is empty if there is none.
func spelledCall(reply string) (start, end int, spelling forcing.Spelling) {
	if start = strings.Index(reply, probeTool); start < 0 {
		return 0, 0, spelling
	}
	call := reply[start:]
	first, end := jsonArguments(call)
	if end == 0 {
		if first, end, spelling = taggedArguments(call); end == 0 {
			return 0, 0, spelling
		}
	}
	spelling.Call = strings.ReplaceAll(call[:first], probeTool, "{name}") + "{arguments}"
	return start, start + end, spelling
}

func jsonArguments(call string) (first, end int) {
	first = max(strings.LastIndex(call[:max(strings.Index(call, "a_key"), 0)], "{"), 0)
	var value json.RawMessage
	if json.NewDecoder(strings.NewReader(call[first:])).Decode(&value) != nil || !areProbeArguments(string(value)) {
		return 0, 0
	}
	return first, first + len(value)
}

func taggedArguments(call string) (first, end int, spelling forcing.Spelling) {
	match := probeTags.FindStringSubmatch(call)
	if match == nil {
		return 0, 0, spelling
	}
	toKey, toText, toNext, toJSON, rest := match[1], match[2], match[3], match[4], call[len(match[0]):]
	opener := tagStart.FindString(toNext)
	after := strings.TrimSuffix(toNext, opener)
	ending := strings.TrimRightFunc(after, unicode.IsSpace)
	if opener == "" || ending == "" || !strings.HasSuffix(toKey, opener) || !strings.HasPrefix(rest, ending) {
		return 0, 0, spelling
	}
	if strings.HasPrefix(rest, after) { // The space after an argument may come only where another follows.
		ending = after
	}
	spelling.Text, spelling.JSON = opener+"{key}"+toText+"{value}"+ending, opener+"{key}"+toJSON+"{value}"+ending
	spelling.Between = after[len(ending):]
	return len(toKey) - len(opener), len(match[0]) + len(ending), spelling
}
