package forcing

import (
	"slices"
	"strings"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/jsonvalue"
)

type object = jsonvalue.Object

var (
	// The values of these keywords are data, in which a "$ref" is no reference.
	dataKeywords = []string{"const", "enum", "default", "examples"}
	// The values of these map names to schemas, and a name there is no keyword.
	namingKeywords  = []string{"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
	nestingKeywords = []string{"anyOf", "oneOf", "allOf", "items", "prefixItems", "additionalProperties"}
)

// closeObjects makes each object that lists its properties allow no others. A schema that combines lists of
// properties stays as it is, as nothing might fit it if closed.
func closeObjects(schema any) {
	all := parts(schema)
	if slices.ContainsFunc(all, combines) {
		return
	}
	for _, part := range all {
		if listsItsKeys(part) && count(part, "additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties") == 0 {
			part.Set("additionalProperties", false)
		}
	}
}

func parts(schema any) (found []*object) {
	switch schema := schema.(type) {
	case []any:
		for _, each := range schema {
			found = append(found, parts(each)...)
		}
	case *object:
		found = append(found, schema)
		for key, value := range schema.All() {
			if named, ok := value.(*object); ok && slices.Contains(namingKeywords, key) {
				for _, each := range named.All() {
					found = append(found, parts(each)...)
				}
			} else if slices.Contains(nestingKeywords, key) {
				found = append(found, parts(value)...)
			}
		}
	}
	return found
}

func combines(part *object) bool {
	ways := count(part, "$ref", "anyOf", "oneOf", "allOf")
	isBesideKeys := ways > 0 && count(part, "properties", "required") > 0
	isSeveral := ways > 1 || len(jsonvalue.At[[]any](part, "allOf")) > 1
	return isBesideKeys || isSeveral || count(part, "if", "not", "dependentSchemas", "dependentRequired", "dependencies") > 0
}

// listsItsKeys reports whether a schema has properties, and requires no others.
func listsItsKeys(schema *object) bool {
	properties := jsonvalue.At[*object](schema, "properties")
	required := jsonvalue.At[[]any](schema, "required")
	if properties == nil || (required == nil && count(schema, "required") > 0) {
		return false
	}
	return !slices.ContainsFunc(required, func(each any) bool {
		name, ok := each.(string)
		return !ok || count(properties, name) == 0
	})
}

// moved returns a copy whose references still hold once it lies at the pointer home.
func moved(schema any, home string) any {
	switch schema := schema.(type) {
	case []any:
		list := make([]any, len(schema))
		for i, each := range schema {
			list[i] = moved(each, home)
		}
		return list
	case *object:
		result := &object{}
		for key, value := range schema.All() {
			reference, _ := value.(string)
			if key == "$ref" && (reference == "#" || strings.HasPrefix(reference, "#/")) {
				value = home + reference[1:]
			} else if named, ok := value.(*object); ok && slices.Contains(namingKeywords, key) {
				renamed := &object{}
				for name, each := range named.All() {
					renamed.Set(name, moved(each, home))
				}
				value = renamed
			} else if !slices.Contains(dataKeywords, key) {
				value = moved(value, home)
			}
			result.Set(key, value)
		}
		return result
	}
	return schema
}

// count returns how many of the keys an object has.
func count(o *object, keys ...string) (n int) {
	for _, key := range keys {
		if _, ok := o.Get(key); ok {
			n++
		}
	}
	return n
}

// with returns a copy of base that also has the alternating keys and values.
func with(base *object, pairs ...any) *object {
	result := &object{}
	for key, value := range base.All() {
		result.Set(key, value)
	}
	for i := 0; i < len(pairs); i += 2 {
		result.Set(pairs[i].(string), pairs[i+1])
	}
	return result
}
