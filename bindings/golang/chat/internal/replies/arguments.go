package replies

import (
	"encoding/json"
	"math"
	"slices"
	"strconv"
	"strings"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/jsonvalue"
)

var flags = map[string]bool{"true": true, "1": true, "false": false, "0": false}

// typeOf returns JSON Schema's name for a value's type.
func typeOf(value any) string {
	switch value := value.(type) {
	case string:
		return "string"
	case bool:
		return "boolean"
	case []any:
		return "array"
	case *jsonvalue.Object:
		return "object"
	case json.Number:
		if strings.ContainsAny(value.String(), ".eE") {
			return "number"
		}
		return "integer"
	}
	return "null"
}

// applyTypes gives arguments the types that a tool's schema asks for. What does not fit stays.
// isQuoted says that the format tells strings from other values.
func applyTypes(arguments, schema *jsonvalue.Object, isQuoted bool) {
	properties := jsonvalue.At[*jsonvalue.Object](schema, "properties")
	for key, value := range arguments.All() {
		types := typesOf(jsonvalue.At[any](properties, key), schema, map[*jsonvalue.Object]bool{})
		arguments.Set(key, typed(value, types, isQuoted))
	}
}

func typed(value any, types []string, isQuoted bool) any {
	allowsString := slices.Contains(types, "string")
	switch value := value.(type) {
	case string:
		if !isQuoted || !allowsString {
			return converted(value, types)
		}
	case []any:
		for i, each := range value {
			if text, ok := each.(string); ok && !isQuoted && !slices.Contains(types, "array") { // The key was repeated.
				value[i] = converted(text, types)
			}
		}
	case json.Number:
		isOther := func(name string) bool { return name != "string" && name != "null" }
		if typeOf(value) == "integer" && allowsString && !slices.ContainsFunc(types, isOther) {
			return value.String()
		}
	}
	return value
}

func converted(text string, types []string) any {
	if !slices.ContainsFunc(types, func(name string) bool { return name != "string" }) {
		return text
	}
	value := spelt(text)
	kind, number := typeOf(value), 0.0
	if kind == "number" {
		if number, _ = value.(json.Number).Float64(); math.IsInf(number, 0) {
			return text
		}
	}
	flag, isFlag := flags[strings.ToLower(trim(text))]
	for _, wanted := range types {
		switch {
		case wanted == "boolean" && isFlag:
			return flag
		case wanted == "integer" && kind == "number" && number == math.Trunc(number):
			return json.Number(strconv.FormatFloat(number, 'f', 0, 64))
		case kind != "string" && (wanted == kind || wanted == "number" && kind == "integer"):
			return value
		}
	}
	return text
}

// spelt returns the value that a text spells as JSON or in Python, or else the text.
func spelt(text string) any {
	value, err := parseJSON(text)
	if err != nil {
		value, err = (&literalReader{rest: text}).readValue()
	}
	if err != nil {
		return text
	}
	return value
}

func typesOf(value any, root *jsonvalue.Object, seen map[*jsonvalue.Object]bool) (types []string) {
	schema, ok := value.(*jsonvalue.Object)
	if !ok || seen[schema] {
		return nil
	}
	seen[schema] = true
	for _, each := range slices.Concat([]any{jsonvalue.At[any](schema, "type")}, jsonvalue.At[[]any](schema, "type")) {
		if name, ok := each.(string); ok {
			types = append(types, name)
		}
	}
	for _, each := range jsonvalue.At[[]any](schema, "enum") {
		types = append(types, typeOf(each))
	}
	if constant, ok := schema.Get("const"); ok {
		types = append(types, typeOf(constant))
	}
	for _, keyword := range []string{"anyOf", "oneOf", "allOf"} {
		for _, choice := range jsonvalue.At[[]any](schema, keyword) {
			types = append(types, typesOf(choice, root, seen)...)
		}
	}
	if reference := jsonvalue.At[string](schema, "$ref"); strings.HasPrefix(reference, "#") {
		types = append(types, typesOf(descend(root, strings.Split(reference, "/")[1:]), root, seen)...)
	}
	if jsonvalue.At[bool](schema, "nullable") {
		types = append(types, "null")
	}
	return types
}
