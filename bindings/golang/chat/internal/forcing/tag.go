package forcing

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/jsonvalue"
)

// A Spelling says how a family writes calls. It is the "forced" key of an entry in the table of formats.
type Spelling struct {
	Open, Call, Close string
	// Separator is nil if a turn has only one call.
	Separator *string
	// Without JSON, the arguments are one JSON object.
	Text, JSON, Between string
	// Thoughts has the opener, the closer and any next header of each kind of thinking block.
	Thoughts [][3]string
}

// A thought is a thinking block that comes before the calls.
type thought struct {
	// opener is empty if the prompt has it, and closer if the server starts the constraint after it.
	opener, closer string
	// header follows the closer, in a family whose calls are a message of their own.
	header     string
	isOptional bool
}

var (
	slot = regexp.MustCompile(`\{(?:name|index|type|arguments)\}`)
	// A name or a key is written without escapes, so it must need none.
	plainName = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]*(?:[-.][A-Za-z0-9_]+)*$`)
)

// afterThought returns the whole structural tag. It has only formats that xgrammar has had since
// 0.1.27, which is why an optional part is a choice with an empty grammar.
func afterThought(thought *thought, calls *object) string {
	var before []any
	if thought != nil && thought.closer != "" {
		block := sequence(tag(thought.opener, with(nil, "type", "any_text"), thought.closer), thought.header)
		if thought.isOptional {
			block = optional(block)
		}
		before = append(before, block)
	}
	// Models leave a blank line after a closing tag, but none inside a message's header.
	if thought != nil && (thought.closer == "" || strings.HasPrefix(thought.closer, "</")) {
		before = append(before, grammar(`[ \n]{0,2}`))
	}
	return jsonvalue.Encode(with(nil, "type", "structural_tag", "format", sequence(append(before, calls)...)))
}

func (s Spelling) calls(c Calls) (*object, error) {
	if s.Call == "" {
		return nil, errInexpressible
	}
	head := slot.Split(s.Call, 2)[0]
	var calls, tags []any
	for name, schema := range c.schemas.All() {
		call, err := s.call(s.Call[len(head):], name, schema.(*object))
		if err != nil {
			return nil, err
		}
		calls, tags = append(calls, call), append(tags, tag("", call, ""))
	}
	if !c.several || s.Separator == nil {
		return sequence(s.Open+head, either(calls), s.Close), nil
	}
	// The head of a call joins the separator, as older xgrammars take no empty one.
	listed := with(nil, "type", "tags_with_separator", "tags", tags, "separator", *s.Separator+head, "at_least_one", true)
	if s.Close != "" {
		return tag(s.Open+head, listed, s.Close), nil
	}
	return sequence(s.Open+head, listed), nil
}

func (s Spelling) call(text, name string, schema *object) (arguments *object, err error) {
	if !plainName.MatchString(name) {
		return nil, errInexpressible
	}
	if s.JSON == "" {
		arguments = jsonSchema(schema)
	} else if arguments, err = s.arguments(schema); err != nil {
		return nil, err
	}
	return filled(text, map[string]any{"{name}": name, "{index}": grammar("[0-9]{1,4}"), "{arguments}": arguments}), nil
}

// arguments lets each argument come at most once, in the schema's order.
func (s Spelling) arguments(schema *object) (*object, error) {
	parameters, err := parametersOf(schema, s.Text != "")
	if err != nil {
		return nil, err
	}
	var written, later, choices []any
	for _, p := range parameters {
		argument, err := s.argument(p)
		if err != nil {
			return nil, err
		}
		following := sequence(s.Between, argument)
		if !p.isRequired {
			following = optional(following)
		}
		written, later = append(written, argument), append(later, following)
	}
	if s.Between == "" {
		return sequence(later...), nil
	}
	// Only the first argument has nothing before it, and any may be the first.
	for i, p := range parameters {
		choices = append(choices, sequence(slices.Concat(written[i:i+1], later[i+1:])...))
		if p.isRequired {
			return either(choices), nil
		}
	}
	return either(append(choices, sequence())), nil
}

func (s Spelling) argument(p parameter) (*object, error) {
	if !plainName.MatchString(p.key) {
		return nil, errInexpressible
	}
	var choices []any
	before, after, _ := strings.Cut(strings.ReplaceAll(s.Text, "{key}", p.key), "{value}")
	closer := strings.TrimSpace(after)
	for _, text := range p.texts {
		switch text := text.(type) {
		case string:
			if strings.Contains(text, closer) {
				return nil, errInexpressible
			}
			choices = append(choices, sequence(before, text, after))
		case anyText:
			// The text ends at the closer, even if the model leaves out the space before that.
			_, rest, _ := strings.Cut(after, closer)
			choices = append(choices, sequence(tag(before, with(nil, "type", "any_text"), closer), rest))
		case line:
			first, _ := utf8.DecodeRuneInString(closer)
			choices = append(choices, sequence(before, grammar(fmt.Sprintf(`[^\n\u%04x]{%d,%d}`, first, text.least, text.most)), after))
		}
	}
	if p.jsonSchema != nil {
		before, after, _ := strings.Cut(strings.ReplaceAll(s.JSON, "{key}", p.key), "{value}")
		types := map[string]any{"{type}": grammar(`"number" | "boolean" | "null" | "array" | "object"`)}
		choices = append(choices, sequence(filled(before, types), jsonSchema(p.jsonSchema), after))
	}
	return either(choices), nil
}

// filled returns text with a string or a format in each of its slots.
func filled(text string, slots map[string]any) *object {
	pieces := slot.Split(text, -1)
	var all []any
	for i, name := range slot.FindAllString(text, -1) {
		value, ok := slots[name]
		if !ok {
			value = name
		}
		all = append(all, pieces[i], value)
	}
	return sequence(append(all, pieces[len(pieces)-1])...)
}

// sequence takes strings and formats. It joins neighbouring strings, so that no marker is split
// between two formats.
func sequence(parts ...any) *object {
	var elements []any
	text := ""
	flush := func() {
		if text != "" {
			elements, text = append(elements, with(nil, "type", "const_string", "value", text)), ""
		}
	}
	var add func(parts []any)
	add = func(parts []any) {
		for _, part := range parts {
			format, _ := part.(*object)
			switch kind := jsonvalue.At[string](format, "type"); {
			case format == nil:
				text += part.(string)
			case kind == "const_string":
				text += jsonvalue.At[string](format, "value")
			case kind == "sequence":
				add(jsonvalue.At[[]any](format, "elements"))
			case format != nothing:
				flush()
				elements = append(elements, format)
			}
		}
	}
	add(parts)
	flush()
	switch len(elements) {
	case 0:
		return nothing
	case 1:
		return elements[0].(*object)
	}
	return with(nil, "type", "sequence", "elements", elements)
}

var nothing = grammar(`""`)

func either(choices []any) *object {
	if len(choices) == 1 {
		return choices[0].(*object)
	}
	return with(nil, "type", "or", "elements", choices)
}

func optional(part *object) *object { return either([]any{part, nothing}) }

func tag(begin string, content *object, end string) *object {
	return with(nil, "type", "tag", "begin", begin, "content", content, "end", end)
}

func grammar(expression string) *object {
	return with(nil, "type", "grammar", "grammar", "root ::= "+expression)
}

func jsonSchema(schema any) *object { return with(nil, "type", "json_schema", "json_schema", schema) }
