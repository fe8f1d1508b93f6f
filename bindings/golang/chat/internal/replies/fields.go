package replies

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/jsonvalue"
	"example.com/sglang-scheduler/bindings/golang/chat/internal/pattern"
)

const maxFields = 32

// A role is what a field holds.
type role int

const (
	markupRole role = iota
	reasoningRole
	textRole
	callsRole
	roles
)

// rolePrefixes says how the names of each role's fields begin. Any other field is markup.
var rolePrefixes = map[string]role{"thinking": reasoningRole, "reasoning": reasoningRole, "content": textRole, "tool_calls": callsRole}

var placeholder = regexp.MustCompile(`\{[\pL\pN_]+(?:\.[\pL\pN_]+)*\}`)

// A field is one kind of part of a reply, and the delimiters around it. It never changes once made.
type field struct {
	role role
	// The implicit field has no opener, and gets whatever lies outside the others.
	opener, closer *pattern.Pattern
	content        *content
	repeats        bool
	join           string
	transform      any
	transformsEach bool
	// isBracketed says that the body ends where its brackets balance, and the closer is optional.
	isBracketed bool
	// A closer does not count inside a match of shield.
	shield *pattern.Pattern
}

// streams reports whether the body is the value, so that it can be shown before it ends.
func (f *field) streams() bool {
	return f.content.kind == "text" && f.transform == nil && f.role != callsRole
}

// value parses and transforms a body. It returns nil if that is not what the field holds.
func (f *field) value(body string, groups map[string]string) any {
	parsed, err := f.content.parse(body)
	if err != nil {
		return nil
	}
	if f.transform == nil {
		return parsed
	}
	if !f.transformsEach {
		scope := new(jsonvalue.Object)
		scope.Set("content", parsed)
		return f.transformed(scope, groups)
	}
	list, _ := parsed.([]any)
	for i, each := range list {
		scope, ok := each.(*jsonvalue.Object)
		if !ok {
			return nil
		}
		list[i] = f.transformed(scope, groups)
	}
	return list
}

// transformed fills the transform's placeholders. A missing value is nil.
func (f *field) transformed(scope *jsonvalue.Object, groups map[string]string) any {
	for name, text := range groups {
		if _, ok := scope.Get(name); !ok {
			scope.Set(name, text)
		}
	}
	return mapPlaceholders(f.transform, func(text string) any {
		return descend(scope, strings.Split(text[1:len(text)-1], "."))
	})
}

func descend(value any, keys []string) any {
	for _, key := range keys {
		object, _ := value.(*jsonvalue.Object)
		value, _ = object.Get(key)
	}
	return value
}

// mapPlaceholders copies a transform, and replaces each string that holds a placeholder.
func mapPlaceholders(transform any, replace func(string) any) any {
	switch transform := transform.(type) {
	case *jsonvalue.Object:
		object := new(jsonvalue.Object)
		for key, each := range transform.All() {
			object.Set(key, mapPlaceholders(each, replace))
		}
		return object
	case []any:
		list := make([]any, len(transform))
		for i, each := range transform {
			list[i] = mapPlaceholders(each, replace)
		}
		return list
	case string:
		if placeholder.MatchString(transform) {
			return replace(transform)
		}
	}
	return transform
}

// A template is a compiled response_template.
type template struct {
	anchor *pattern.Pattern
	fields []*field
}

// readTemplate checks a response_template, which may come from a checkpoint. An error names the key.
func readTemplate(value any) (*template, error) {
	c := new(checker)
	spec := c.object("it", value, "version", "defaults", "fields", "start_anchor", "start_anchor_pattern")
	if version, ok := spec.Get("version"); ok && version != json.Number("1") {
		c.failf("version must be 1, got %.80s", jsonvalue.Encode(version))
	}
	c.section(spec, "defaults")
	t := &template{anchor: c.delimiter(spec, "start_anchor")}
	if t.anchor == nil {
		c.failf("it needs start_anchor or start_anchor_pattern")
	}
	specs := c.section(spec, "fields")
	if count := len(specs.Keys()); count == 0 || count > maxFields {
		c.failf("fields must hold from 1 to %d fields", maxFields)
	}
	if c.err != nil {
		return nil, c.err
	}
	implicit := 0
	for name, each := range specs.All() {
		f := c.field(name, each)
		if c.err == nil {
			t.fields = append(t.fields, c.forms(f)...)
		}
		if c.err != nil {
			return nil, fmt.Errorf("in the field %.80q, %w", name, c.err)
		}
		if f.opener == nil {
			implicit++
		}
	}
	if implicit > 1 {
		return nil, errors.New("only one field may lack open and open_pattern")
	}
	return t, nil
}

func (c *checker) field(name string, value any) *field {
	spec := c.object("it", value, "open", "open_pattern", "close", "close_pattern", "content", "content_args",
		"repeats", "join", "optional", "transform", "transform_each")
	setting(c, spec, "optional", true)
	f := &field{
		opener:         c.delimiter(spec, "open"),
		closer:         c.delimiter(spec, "close"),
		content:        c.content(setting(c, spec, "content", "text"), c.section(spec, "content_args")),
		repeats:        setting(c, spec, "repeats", false),
		join:           setting(c, spec, "join", ""),
		transform:      jsonvalue.At[any](spec, "transform"),
		transformsEach: setting(c, spec, "transform_each", false),
	}
	for prefix, r := range rolePrefixes {
		if strings.HasPrefix(name, prefix) {
			f.role = r
		}
	}
	switch {
	case jsonvalue.At[any](spec, "join") != nil && !f.repeats:
		c.failf("join needs repeats")
	case f.transformsEach && f.transform == nil:
		c.failf("transform_each needs transform")
	case f.opener == nil && !f.streams():
		c.failf("open or open_pattern is needed for anything but plain text")
	}
	mapPlaceholders(f.transform, func(text string) any {
		if placeholder.FindString(text) != text {
			c.failf("transform has text around the placeholder in %.80q", text)
		}
		return nil
	})
	return f
}

// forms returns the field once for each way in which the end of its body is found.
func (c *checker) forms(f *field) []*field {
	before := func(start string, shield *pattern.Pattern) *field {
		form := *f
		form.opener = c.compile("open", `(?:`+strings.TrimPrefix(f.opener.Source, "(?s)")+`)(?=\s*`+start+`)`)
		form.shield, form.isBracketed = shield, shield == nil
		return &form
	}
	switch {
	case f.role != callsRole:
	case f.content.kind == "json" && !f.content.allowsText:
		return []*field{before(`[\[{]`, nil)}
	case f.content.kind == "python-call-list":
		quoted := c.compile("content", `'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"`)
		return []*field{before(`\[`, nil), before(`[\w.-]+\(`, quoted)}
	case f.content.tag != nil && isMarker(f.content.tag.Suffix):
		f.shield = f.content.tag
	}
	return []*field{f}
}
