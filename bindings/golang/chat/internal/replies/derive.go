package replies

import (
	"encoding/json"
	"regexp"
	"slices"
	"strings"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/jsonvalue"
)

// This file makes a field of a response_template from what a chat template wrote for the probe. It
// knows markers around JSON, and around tags for keys and values. The caller checks the result.

const (
	maxProbeReply = 4000
	markerSource  = `<[^<>\s]*>|\[/?[A-Z_]+\]`
	nameSource    = `(?P<name>[\w.-]+)\s*`
)

var (
	wholeMarker = regexp.MustCompile(`^(?:` + markerSource + `)$`)
	piece       = regexp.MustCompile(markerSource + `|[\pL\pN_]+|[^\s\pZ]`)
	wholeID     = regexp.MustCompile(`^(?:call0000\d|\d+)$`)
)

// A foundCall is where a call lies, the pattern from there to its arguments, and how those are read.
type foundCall struct {
	start, end int
	head       string
	field      map[string]any
}

func deriveThinking(written string) map[string]any {
	before, after, _ := strings.Cut(written[max(0, len(written)-maxProbeReply):], probeThought)
	after, _, _ = strings.Cut(after, probeAnswer)
	opening, closing := piecesOf(before), piecesOf(after)
	if len(opening) == 0 || len(closing) == 0 || !wholeMarker.MatchString(opening[len(opening)-1]) {
		return nil
	}
	return map[string]any{"open": opening[len(opening)-1], "close_pattern": patternOf(closing)}
}

// deriveCalls takes a reply with one call, and one with two, which is empty if the template refused.
func deriveCalls(one, two string) map[string]any {
	if max(len(one), len(two)) > maxProbeReply {
		return nil
	}
	call := findCall(one)
	if call == nil {
		return nil
	}
	before, after := piecesOf(one[:call.start]), piecesOf(one[call.end:])
	opener, closer := patternOf(before), patternOf(after)
	if between, ok := betweenCalls(two); ok {
		// What is also between two calls belongs to each. The rest surrounds them all.
		ends := sharedLength(between, after)
		begins := sharedEnd(between[ends:], before)
		opener, closer = patternOf(before[len(before)-begins:]), patternOf(after[:ends])
		if section := before[:len(before)-begins]; len(section) > 0 {
			opener = `(?:` + patternOf(section) + `\s*|\G\s*)` + opener
		}
		for _, ending := range [][]string{after[ends:], between[ends : len(between)-begins]} {
			if len(ending) > 0 {
				closer += `(?:\s*` + patternOf(ending) + `)?`
			}
		}
	}
	if opener == "" { // Without a marker, a call is sought only where the answer begins.
		opener = `\G`
	}
	call.field["open_pattern"], call.field["close_pattern"], call.field["repeats"] = opener+`\s*`+call.head, closer, true
	return call.field
}

func betweenCalls(reply string) (pieces []string, ok bool) {
	if first := findCall(reply); first != nil {
		if second := findCall(reply[first.end:]); second != nil {
			return piecesOf(reply[first.end:][:second.start]), true
		}
	}
	return nil, false
}

func callField(kind, name, arguments string) map[string]any {
	function := map[string]any{"name": "{" + name + "}", "arguments": "{" + arguments + "}"}
	return map[string]any{"content": kind, "transform": map[string]any{"function": function}}
}

func findCall(reply string) *foundCall {
	name := strings.Index(reply, probeTool)
	if name < 0 {
		return nil
	}
	for at, r := range reply {
		var raw json.RawMessage
		if r != '{' || json.NewDecoder(strings.NewReader(reply[at:])).Decode(&raw) != nil {
			continue
		}
		if areProbeArguments(string(raw)) && name < at {
			head := nameSource + patternOf(piecesOf(reply[name+len(probeTool):at]))
			return &foundCall{name, at + len(raw), head, callField("json", "name", "content")}
		}
		value, _ := jsonvalue.Parse(string(raw))
		named := pathTo(value, func(each any) bool { return each == probeTool })
		given := pathTo(value, func(each any) bool { return areProbeArguments(jsonvalue.Encode(each)) })
		if named != "" && given != "" {
			return &foundCall{at, at + len(raw), "", callField("json", "content"+named, "content"+given)}
		}
	}
	return findTags(reply, name)
}

// pathTo returns the keys that lead to a value, each after a dot.
func pathTo(value any, isWanted func(any) bool) string {
	object, _ := value.(*jsonvalue.Object)
	for key, each := range object.All() {
		if isWanted(each) {
			return "." + key
		}
		if rest := pathTo(each, isWanted); rest != "" {
			return "." + key + rest
		}
	}
	return ""
}

func findTags(reply string, name int) *foundCall {
	var gaps []string
	rest := reply[name+len(probeTool):]
	for _, word := range strings.Split(strings.NewReplacer(`"`, "", ": ", ", ").Replace(strings.Trim(probeArguments, "{}")), ", ") {
		gap, after, ok := strings.Cut(rest, word)
		if !ok {
			return nil
		}
		gaps, rest = append(gaps, gap), after
	}
	toKey, toValue, toNext := piecesOf(gaps[0]), piecesOf(gaps[1]), piecesOf(gaps[2])
	ends := sharedLength(toNext, piece.FindAllString(rest, -1))
	begins := sharedEnd(toNext[ends:], toKey)
	if ends == 0 || begins == 0 {
		return nil
	}
	// A value keeps its own whitespace, and loses only what the template puts around it.
	lead, trail := gaps[1][len(trimRight(gaps[1])):], strings.TrimSuffix(gaps[2], trimLeft(gaps[2]))
	field := callField("xml-inline", "name", "content")
	field["content_args"] = map[string]any{"tag_pattern": patternOf(toKey[len(toKey)-begins:]) + `\s*(?P<key>[\w.-]+)\s*` +
		patternOf(toValue) + `(?:` + lead + `)?(?P<value>.*?)(?:` + trail + `)?` + patternOf(toNext[:ends])}
	end := len(reply) - len(rest) + piece.FindAllStringIndex(rest, ends)[ends-1][1]
	return &foundCall{name, end, nameSource + patternOf(toKey[:len(toKey)-begins]), field}
}

// piecesOf splits a text into markers, words and signs. Ids and counts all become one piece, "0".
func piecesOf(text string) []string {
	pieces := piece.FindAllString(text, -1)
	for i, each := range pieces {
		pieces[i] = wholeID.ReplaceAllString(each, "0")
	}
	return pieces
}

func patternOf(pieces []string) string {
	sources := make([]string, len(pieces))
	for i, each := range pieces {
		if sources[i] = regexp.QuoteMeta(each); each == "0" {
			sources[i] = `[\w-]+`
		}
	}
	return strings.Join(sources, `\s*`)
}

func sharedEnd(a, b []string) int {
	a, b = slices.Clone(a), slices.Clone(b)
	slices.Reverse(a)
	slices.Reverse(b)
	return sharedLength(a, b)
}
