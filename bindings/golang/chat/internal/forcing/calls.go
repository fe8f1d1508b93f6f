// Package forcing makes the constraint that forces a reply to be tool calls.
//
// Python's text/_forcing/ makes the same, and tests/golden/forced.json holds both to it.
package forcing

import (
	"encoding/json"
	"errors"
	"fmt"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/jsonvalue"
)

// Calls says which tools a reply must call.
type Calls struct {
	// schemas has each tool's parameters under its name.
	schemas *object
	several bool
}

// NewCalls forces one call of the tool with this name. With an empty name, it forces one or more
// calls of any tools.
func NewCalls(tools []json.RawMessage, name string) (Calls, error) {
	all := &object{}
	for i, tool := range tools {
		own, schema, err := readTool(tool)
		if err != nil {
			return Calls{}, fmt.Errorf("in Tools[%d]: %w", i, err)
		}
		if count(all, own) > 0 {
			return Calls{}, fmt.Errorf("two of Tools are called %q", own)
		}
		all.Set(own, schema)
	}
	if len(tools) == 0 {
		return Calls{}, errors.New("a call cannot be forced without Tools")
	}
	if name == "" {
		return Calls{schemas: all, several: true}, nil
	}
	schema, ok := all.Get(name)
	if !ok {
		return Calls{}, fmt.Errorf("the tool to call must be one of %q, got %q", all.Keys(), name)
	}
	return Calls{schemas: with(nil, name, schema)}, nil
}

func readTool(tool json.RawMessage) (name string, schema *object, err error) {
	value, err := jsonvalue.Parse(string(tool))
	if err != nil {
		return "", nil, err
	}
	function, _ := value.(*object)
	if count(function, "function") > 0 {
		function = jsonvalue.At[*object](function, "function")
	}
	if name = jsonvalue.At[string](function, "name"); name == "" {
		return "", nil, errors.New("it must be a function with a name")
	}
	given, _ := function.Get("parameters")
	parameters, ok := given.(*object)
	if !ok && given != nil {
		return "", nil, errors.New("its parameters must be a JSON Schema")
	}
	if len(parameters.Keys()) == 0 {
		parameters = with(nil, "properties", &object{}, "additionalProperties", false)
	}
	schema = with(nil, "type", "object")
	for key, value := range parameters.All() {
		if key != "$id" && key != "$schema" {
			schema.Set(key, value)
		}
	}
	if jsonvalue.At[bool](function, "strict") {
		closeObjects(schema)
	}
	return name, schema, nil
}

// ListSchema returns the JSON Schema of a list of the calls, which every server can enforce.
func (c Calls) ListSchema() string { return jsonvalue.Encode(c.list()) }

// list moves each tool's schema whole under a name of its own, and its references follow.
func (c Calls) list() *object {
	definitions, choices := &object{}, []any{}
	for name, schema := range c.schemas.All() {
		key := fmt.Sprint("tool", len(choices))
		definitions.Set(key, moved(schema, "#/$defs/"+key))
		properties := with(nil, "name", with(nil, "const", name), "parameters", with(nil, "$ref", "#/$defs/"+key))
		choices = append(choices, with(nil,
			"type", "object", "properties", properties, "required", []any{"name", "parameters"}, "additionalProperties", false))
	}
	list := with(nil, "type", "array", "minItems", 1, "items", with(nil, "anyOf", choices), "$defs", definitions)
	if !c.several {
		list.Set("maxItems", 1)
	}
	return list
}
