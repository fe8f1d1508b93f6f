package forcing

import (
	"encoding/json"
	"errors"
	"slices"
	"strings"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/jsonvalue"
)

// This file takes a tool's schema apart, for families that write each argument between markers of
// its own. There a string stands without quotes, so JSON Schema cannot constrain it.

var (
	errInexpressible = errors.New("the family's own format cannot guarantee what the schema asks")

	homes       = []string{"$defs", "definitions"}
	annotations = append([]string{
		"$schema", "$id", "$comment", "title", "description", "default", "examples",
		"deprecated", "readOnly", "writeOnly", "nullable",
	}, homes...)
)

const (
	// A string of limited length cannot hold the first character of its closer. That suits only a label.
	longestLabel = 128
	deepest      = 16
)

type (
	anyText struct{}
	line    struct{ least, most int64 }
)

type parameter struct {
	key        string
	isRequired bool
	// Each of the raw strings is a string, a line or an anyText.
	texts []any
	// The values that are written as JSON fit jsonSchema. It is nil if there are none.
	jsonSchema any
}

func parametersOf(schema *object, hasRawText bool) (parameters []parameter, err error) {
	others, _ := schema.Get("additionalProperties")
	if !hasOnly(schema, "type", "properties", "required", "additionalProperties") || !listsItsKeys(schema) || (others != nil && others != false) {
		return nil, errInexpressible
	}
	for key, own := range jsonvalue.At[*object](schema, "properties").All() {
		p := parameter{key: key, isRequired: slices.Contains(jsonvalue.At[[]any](schema, "required"), any(key))}
		if hasRawText {
			if p.texts, own, err = split(own, schema); err != nil {
				return nil, err
			}
		}
		if p.jsonSchema, err = withDefinitions(own, schema); err != nil {
			return nil, err
		}
		parameters = append(parameters, p)
	}
	return parameters, nil
}

// split returns the raw strings that a schema allows, and a schema for its other values.
func split(schema any, root *object) (texts []any, rest any, err error) {
	all, err := options(schema, root, 0)
	if err != nil || !slices.ContainsFunc(all, isString) {
		return nil, schema, err
	}
	for _, each := range all {
		switch jsonvalue.At[string](each, "type") {
		case "string":
			text, err := textOf(each)
			if err != nil {
				return nil, nil, err
			}
			texts = append(texts, text)
		case "null":
			rest = with(nil, "type", "null")
		default: // Beside a number, a reader would take the string "1" for that number.
			return nil, nil, errInexpressible
		}
	}
	return texts, rest, nil
}

func isString(schema *object) bool { return jsonvalue.At[string](schema, "type") == "string" }

// options returns schemas of one type each, which together allow what this one does.
func options(given any, root *object, depth int) (found []*object, err error) {
	schema, ok := given.(*object)
	if depth > deepest || !ok {
		return nil, errInexpressible
	}
	values, kinds := jsonvalue.At[[]any](schema, "enum"), jsonvalue.At[[]any](schema, "type")
	if value, ok := schema.Get("const"); ok {
		values = []any{value}
	}
	if kind := jsonvalue.At[string](schema, "type"); kind != "" {
		kinds = []any{kind}
	} else if hasOnly(schema) {
		kinds = []any{"string"}
	}
	branches := jsonvalue.At[[]any](schema, "anyOf")
	if branches == nil {
		branches = jsonvalue.At[[]any](schema, "oneOf")
	}
	switch {
	case len(values) > 0 && hasOnly(schema, "type", "const", "enum"):
		for _, value := range values {
			kind := "other"
			if _, ok := value.(string); ok {
				kind = "string"
			} else if value == nil {
				kind = "null"
			}
			found = append(found, with(nil, "type", kind, "const", value))
		}
	case len(kinds) > 0:
		for _, kind := range kinds {
			found = append(found, with(schema, "type", kind))
		}
	case hasOnly(schema, "$ref"):
		return options(target(jsonvalue.At[string](schema, "$ref"), root), root, depth+1)
	case len(branches) > 0:
		for _, branch := range branches {
			more, err := options(branch, root, depth+1)
			if err != nil || (!hasOnly(schema, "anyOf") && slices.ContainsFunc(more, isString)) {
				return nil, errInexpressible
			}
			found = append(found, more...)
		}
	default:
		return nil, errInexpressible
	}
	return found, nil
}

func textOf(schema *object) (any, error) {
	if hasOnly(schema, "type") {
		return anyText{}, nil
	}
	if text := jsonvalue.At[string](schema, "const"); hasOnly(schema, "type", "const") && text == strings.Trim(text, " \t\r\n") {
		return text, nil
	}
	least, leastErr := jsonvalue.At[json.Number](schema, "minLength").Int64()
	most, mostErr := jsonvalue.At[json.Number](schema, "maxLength").Int64()
	areIntegers := mostErr == nil && (leastErr == nil || count(schema, "minLength") == 0)
	if areIntegers && 0 <= least && least <= most && most <= longestLabel && hasOnly(schema, "type", "minLength", "maxLength") {
		return line{least, most}, nil
	}
	return nil, errInexpressible
}

// withDefinitions lets a parameter's schema become a root, by adding what it may refer to.
func withDefinitions(given any, root *object) (any, error) {
	schema, ok := given.(*object)
	if !ok || len(references(schema)) == 0 {
		return given, nil
	}
	if count(schema, homes...) > 0 {
		return nil, errInexpressible
	}
	for _, home := range homes {
		if definitions, ok := root.Get(home); ok {
			schema = with(schema, home, definitions)
		}
	}
	if slices.ContainsFunc(references(schema), func(each string) bool { return target(each, root) == nil }) {
		return nil, errInexpressible
	}
	return schema, nil
}

func references(value any) (found []string) {
	members, _ := value.([]any)
	inner, _ := value.(*object)
	for key, each := range inner.All() {
		if reference, ok := each.(string); ok && key == "$ref" {
			found = append(found, reference)
		}
		members = append(members, each)
	}
	for _, each := range members {
		found = append(found, references(each)...)
	}
	return found
}

// target returns nil unless the reference names one of the root's definitions.
func target(reference string, root *object) any {
	path := strings.Split(reference, "/")
	if len(path) != 3 || path[0] != "#" || !slices.Contains(homes, path[1]) {
		return nil
	}
	found, _ := jsonvalue.At[*object](root, path[1]).Get(path[2])
	return found
}

func hasOnly(schema *object, keywords ...string) bool {
	return !slices.ContainsFunc(schema.Keys(), func(key string) bool {
		return !slices.Contains(keywords, key) && !slices.Contains(annotations, key)
	})
}
