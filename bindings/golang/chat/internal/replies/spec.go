package replies

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/jsonvalue"
	"example.com/sglang-scheduler/bindings/golang/chat/internal/pattern"
)

// A checker reads the JSON of a response_template, and keeps the first fault that it finds. After
// one, what it returns is only good enough to go on with.
type checker struct{ err error }

func (c *checker) failf(format string, args ...any) {
	if c.err == nil {
		c.err = fmt.Errorf(format, args...)
	}
}

// object returns value, which must be an object with none but the known keys.
func (c *checker) object(what string, value any, known ...string) *jsonvalue.Object {
	object, ok := value.(*jsonvalue.Object)
	if !ok {
		c.failf("%s must be an object, got %.80s", what, jsonvalue.Encode(value))
	}
	for _, key := range object.Keys() {
		if !slices.Contains(known, key) {
			c.failf("%s has the unknown key %.80q", what, key)
		}
	}
	return object
}

var kinds = map[string]string{"object": "an object", "array": "a list", "string": "a string", "boolean": "true or false"}

// setting returns a key's value, which must have its default's type.
func setting[T any](c *checker, spec *jsonvalue.Object, key string, fallback T) T {
	value := jsonvalue.At[any](spec, key)
	if typed, ok := value.(T); ok {
		return typed
	}
	if value != nil {
		c.failf("%s must be %s, got %.80s", key, kinds[typeOf(fallback)], jsonvalue.Encode(value))
	}
	return fallback
}

func (c *checker) section(spec *jsonvalue.Object, key string) *jsonvalue.Object {
	return setting[*jsonvalue.Object](c, spec, key, nil)
}

func (c *checker) compile(key, source string) *pattern.Pattern {
	compiled, err := pattern.Compile(source)
	if err != nil {
		c.failf("%s cannot be used: %w", key, err)
		compiled, _ = pattern.Compile("")
	}
	return compiled
}

// delimiter reads a literal, a list of literals or a pattern. It returns nil if there is none.
func (c *checker) delimiter(spec *jsonvalue.Object, key string) *pattern.Pattern {
	patternKey := key + "_pattern"
	value, isLiteral := spec.Get(key)
	if _, ok := spec.Get(patternKey); ok {
		if isLiteral {
			c.failf("%s and %s cannot be combined", key, patternKey)
		}
		return c.compile(patternKey, setting(c, spec, patternKey, ""))
	}
	if !isLiteral {
		return nil
	}
	list, _ := value.([]any)
	if len(list) == 0 {
		list = []any{value}
	}
	texts := make([]string, len(list))
	for i, each := range list {
		if texts[i], _ = each.(string); texts[i] == "" {
			c.failf("%s must be a string or a list of strings, and none may be empty", key)
		}
	}
	slices.SortFunc(texts, func(a, b string) int { return cmp.Compare(len(b), len(a)) })
	for i, text := range texts {
		texts[i] = regexp.QuoteMeta(text)
	}
	return c.compile(key, strings.Join(texts, "|"))
}
