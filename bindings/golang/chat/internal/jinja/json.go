package jinja

import (
	"encoding/json"
	"fmt"
	"strings"
	"unicode/utf8"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/jsonvalue"
)

// FromJSON returns what a template sees of a value of package jsonvalue.
func FromJSON(value any) (_ any, err error) {
	defer catch(&err)
	return fromJSON(value), nil
}

// ToJSON writes a value of package jsonvalue as Python's json.dumps does, with no escapes for ASCII's sake.
func ToJSON(value any) (_ string, err error) {
	defer catch(&err)
	return notation{comma: ", ", colon: ": "}.write(fromJSON(value)), nil
}

func fromJSON(value any) any {
	switch value := value.(type) {
	case *jsonvalue.Object:
		object := new(dict)
		for key, item := range value.All() {
			object.set(key, fromJSON(item))
		}
		return object
	case []any:
		items := make([]any, len(value))
		for i, item := range value {
			items[i] = fromJSON(item)
		}
		return list(items...)
	case json.Number:
		return fromNumber(value)
	case string:
		if !utf8.ValidString(value) {
			return string([]rune(value)) // As in encoding/json, each bad byte becomes U+FFFD.
		}
	}
	return value
}

func fromNumber(number json.Number) (value any) {
	var err error
	if strings.ContainsAny(number.String(), ".eE") {
		value, err = number.Float64()
	} else {
		value, err = number.Int64()
	}
	if err != nil {
		panic(failure{fmt.Errorf("the number %.40s does not fit in 64 bits", number)})
	}
	return value
}
