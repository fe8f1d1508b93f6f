package replies

import (
	"cmp"
	"encoding/json"
	"maps"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/jsonvalue"
	"example.com/sglang-scheduler/bindings/golang/chat/internal/pattern"
)

// contentArguments lists each content parser's arguments, apart from "strip".
var contentArguments = map[string][]string{
	"text": nil, "int": nil, "float": nil, "bool": nil, "python-call-list": nil,
	"json":       {"unquoted_keys", "string_delims", "allow_non_json"},
	"xml-inline": {"tag_pattern", "value_parser", "value_parser_by", "merge_duplicates"},
	"kv-lines":   {"line_sep", "kv_sep", "value_parser"},
}

var integer = regexp.MustCompile(`^(?:\+|(-))?0*([0-9]+)$`)

// A content is a parser that makes a value of a field's text. It never changes once made.
type content struct {
	kind                                    string
	strips, allowsText, hasBareKeys, merges bool
	betweenLines, afterKey                  string
	quotes                                  []quote
	tag                                     *pattern.Pattern
	// values reads a tag's or a line's value. If it is nil, the value is its text.
	values *content
	// decidingGroup is the group of a tag that picks one of valuesBy instead.
	decidingGroup string
	valuesBy      map[string]*content
}

func (c *checker) content(kind string, args *jsonvalue.Object) *content {
	known, ok := contentArguments[kind]
	if !ok {
		c.failf("content must be one of %s, got %.80q", strings.Join(slices.Sorted(maps.Keys(contentArguments)), ", "), kind)
	}
	c.object("content_args", args, append([]string{"strip"}, known...)...)
	by := c.object("value_parser_by", c.section(args, "value_parser_by"), "group", "parsers")
	p := &content{
		kind:          kind,
		strips:        setting(c, args, "strip", true),
		allowsText:    setting(c, args, "allow_non_json", false),
		hasBareKeys:   setting(c, args, "unquoted_keys", false),
		merges:        setting(c, args, "merge_duplicates", false),
		betweenLines:  setting(c, args, "line_sep", "\n"),
		afterKey:      setting(c, args, "kv_sep", ":"),
		values:        c.valueParser(jsonvalue.At[any](args, "value_parser")),
		decidingGroup: setting(c, by, "group", ""),
		valuesBy:      map[string]*content{},
	}
	for key, spec := range c.section(by, "parsers").All() {
		p.valuesBy[key] = c.valueParser(spec)
	}
	for _, pair := range setting[[]any](c, args, "string_delims", nil) {
		var q quote
		if marks, _ := pair.([]any); len(marks) == 2 {
			q.opening, _ = marks[0].(string)
			q.closing, _ = marks[1].(string)
		}
		if p.quotes = append(p.quotes, q); q.opening == "" || q.closing == "" {
			c.failf("string_delims must hold pairs of marks, got %.80s", jsonvalue.Encode(pair))
		}
	}
	if kind == "xml-inline" {
		p.tag = c.compile("tag_pattern", setting(c, args, "tag_pattern", ""))
		for _, group := range []string{"key", cmp.Or(p.decidingGroup, "key")} {
			if !p.tag.HasGroup(group) {
				c.failf("tag_pattern lacks the group %.80q", group)
			}
		}
	}
	return p
}

func (c *checker) valueParser(value any) *content {
	if value == nil {
		return nil
	}
	spec := c.object("value_parser", value, "name", "args")
	return c.content(setting(c, spec, "name", "text"), c.section(spec, "args"))
}

func (p *content) isPlainJSON() bool { return p.kind == "json" && p.quotes == nil && !p.hasBareKeys }

func (p *content) stripped(text string) string {
	if p.strips {
		return trim(text)
	}
	return text
}

// parse returns an error for a malformed text. A nil parser returns the text.
func (p *content) parse(text string) (any, error) {
	if p == nil {
		return text, nil
	}
	switch p.kind {
	case "json":
		return p.parseJSON(text)
	case "xml-inline":
		return p.parseTags(text)
	case "kv-lines":
		return p.parseLines(text)
	case "python-call-list":
		return (&literalReader{rest: text}).readCalls()
	case "int":
		if parts := integer.FindStringSubmatch(trim(text)); parts != nil {
			return json.Number(parts[1] + parts[2]), nil
		}
		return nil, errMalformed
	case "float":
		return parseFloat(trim(text))
	case "bool":
		return flags[strings.ToLower(p.stripped(text))], nil
	}
	return p.stripped(text), nil
}

func parseFloat(text string) (any, error) {
	number, err := strconv.ParseFloat(text, 64)
	if err != nil || math.IsNaN(number) || math.IsInf(number, 0) {
		return nil, errMalformed
	}
	if text = strconv.FormatFloat(number, 'g', -1, 64); !strings.ContainsAny(text, ".e") {
		text += ".0"
	}
	return json.Number(text), nil
}

func (p *content) parseJSON(text string) (value any, err error) {
	if p.isPlainJSON() {
		value, err = parseJSON(text)
	} else {
		value, err = (&literalReader{rest: text, quotes: p.quotes, hasBareKeys: p.hasBareKeys}).readValue()
	}
	if err != nil && p.allowsText {
		return p.stripped(text), nil
	}
	return value, err
}

func (p *content) parseTags(text string) (any, error) {
	scanner, members := pattern.NewScanner(text, true), new(jsonvalue.Object)
	for at := p.tag.First.Next(text, 0); at < len(text); {
		end := scanner.Match(p.tag, at)
		if end < 0 && isMarker(p.tag.Prefix) && strings.HasPrefix(text[at:], p.tag.Prefix) {
			return nil, errMalformed
		}
		if end >= 0 {
			groups := scanner.Groups(p.tag)
			parser, ok := p.valuesBy[groups[p.decidingGroup]]
			if !ok {
				parser = p.values
			}
			if key, ok := groups["key"]; ok {
				if err := collect(members, key, groups["value"], parser); err != nil {
					return nil, err
				}
			}
		}
		at = p.tag.First.Next(text, max(end, at+1))
	}
	return p.merged(members), nil
}

// isMarker reports whether a literal is long enough to be more than a sign.
func isMarker(literal string) bool { return utf8.RuneCountInString(literal) > 1 }

func (p *content) parseLines(text string) (any, error) {
	members := new(jsonvalue.Object)
	for line := range strings.SplitSeq(text, p.betweenLines) {
		if key, value, ok := strings.Cut(p.stripped(line), p.afterKey); ok {
			if err := collect(members, p.stripped(key), p.stripped(value), p.values); err != nil {
				return nil, err
			}
		}
	}
	return p.merged(members), nil
}

// collect adds a value to the list of those under key.
func collect(members *jsonvalue.Object, key, text string, parser *content) error {
	value, err := parser.parse(text)
	members.Set(key, append(jsonvalue.At[[]any](members, key), value))
	return err
}

// merged leaves each key its last value, unless repeated ones are to be kept.
func (p *content) merged(members *jsonvalue.Object) any {
	for key, value := range members.All() {
		if values := value.([]any); !p.merges || len(values) == 1 {
			members.Set(key, values[len(values)-1])
		}
	}
	return members
}
