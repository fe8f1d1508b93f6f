// Package jsonvalue holds JSON values that keep the order of their keys and the digits of their
// numbers.
//
// A value is an *Object, a []any, a string, a [json.Number], a bool or nil.
package jsonvalue

import (
	"encoding/json"
	"fmt"
	"iter"
	"strings"
)

// An Object is a JSON object. The zero value is empty, and a nil one reads as empty.
type Object struct {
	keys   []string
	values map[string]any
}

// Keys returns the keys in order. The caller must not change them.
func (o *Object) Keys() []string {
	if o == nil {
		return nil
	}
	return o.keys
}

// All yields each key and value, in order.
func (o *Object) All() iter.Seq2[string, any] {
	return func(yield func(string, any) bool) {
		for _, key := range o.Keys() {
			if !yield(key, o.values[key]) {
				return
			}
		}
	}
}

// Get returns the value under key, and whether there is one.
func (o *Object) Get(key string) (value any, ok bool) {
	if o != nil {
		value, ok = o.values[key]
	}
	return value, ok
}

// Set adds key at the end, or replaces its value in place.
func (o *Object) Set(key string, value any) {
	if o.values == nil {
		o.values = map[string]any{}
	}
	if _, ok := o.values[key]; !ok {
		o.keys = append(o.keys, key)
	}
	o.values[key] = value
}

// At returns the value under key if it is a T, and else the zero value.
func At[T any](o *Object, key string) T {
	value, _ := o.Get(key)
	typed, _ := value.(T)
	return typed
}

// Parse reads strict JSON.
func Parse(text string) (any, error) {
	// This checks the syntax and bounds the depth, so the tokens below cannot fail.
	if err := json.Unmarshal([]byte(text), new(json.RawMessage)); err != nil {
		return nil, err
	}
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.UseNumber()
	return read(decoder), nil
}

func read(decoder *json.Decoder) any {
	token, _ := decoder.Token()
	switch token {
	case json.Delim('['):
		list := []any{}
		for decoder.More() {
			list = append(list, read(decoder))
		}
		decoder.Token()
		return list
	case json.Delim('{'):
		object := &Object{}
		for decoder.More() {
			key := read(decoder).(string)
			object.Set(key, read(decoder))
		}
		decoder.Token()
		return object
	}
	return token
}

// Encode returns compact JSON, in which only what must be escaped is.
func Encode(value any) string {
	var text strings.Builder
	write(&text, value)
	return text.String()
}

func write(text *strings.Builder, value any) {
	switch value := value.(type) {
	case nil:
		text.WriteString("null")
	case string:
		writeString(text, value)
	case []any:
		text.WriteByte('[')
		for i, item := range value {
			if i > 0 {
				text.WriteByte(',')
			}
			write(text, item)
		}
		text.WriteByte(']')
	case *Object:
		text.WriteByte('{')
		for i, key := range value.Keys() {
			if i > 0 {
				text.WriteByte(',')
			}
			writeString(text, key)
			text.WriteByte(':')
			write(text, value.values[key])
		}
		text.WriteByte('}')
	default:
		fmt.Fprint(text, value)
	}
}

var shortEscapes = map[rune]string{'"': `\"`, '\\': `\\`, '\n': `\n`, '\r': `\r`, '\t': `\t`}

func writeString(text *strings.Builder, value string) {
	text.WriteByte('"')
	for _, r := range value {
		if r >= ' ' && r != '"' && r != '\\' {
			text.WriteRune(r)
		} else if escape, ok := shortEscapes[r]; ok {
			text.WriteString(escape)
		} else {
			fmt.Fprintf(text, `\u%04x`, r)
		}
	}
	text.WriteByte('"')
}
