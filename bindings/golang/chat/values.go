package chat

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/ardanlabs/jinja"
)

// toValue goes through JSON, and keeps the order of keys, which the library's own conversion sorts.
func toValue(value any) (jinja.Value, error) {
	data, err := json.Marshal(value)
	if err != nil {
		return jinja.None(), err
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	return readValue(decoder)
}

func readValue(decoder *json.Decoder) (jinja.Value, error) {
	token, err := decoder.Token()
	if err != nil {
		return jinja.None(), err
	}
	switch token := token.(type) {
	case json.Delim:
		return readContainer(decoder, token == '[')
	case json.Number:
		if strings.ContainsAny(token.String(), ".eE") {
			number, err := token.Float64()
			return jinja.NewFloat(number), err
		}
		number, err := token.Int64()
		if err != nil {
			return jinja.None(), fmt.Errorf("the integer %s does not fit in 64 bits", token)
		}
		return jinja.NewInt(number), nil
	}
	return jinja.FromGoValue(token), nil
}

func readContainer(decoder *json.Decoder, isList bool) (jinja.Value, error) {
	// For an object, items holds keys and values in turn.
	var items []jinja.Value
	for decoder.More() {
		item, err := readValue(decoder)
		if err != nil {
			return item, err
		}
		items = append(items, item)
	}
	if _, err := decoder.Token(); err != nil || isList {
		return jinja.NewList(items), err
	}
	object := jinja.NewDict()
	for i := 0; i < len(items); i += 2 {
		object.AsDict().Set(items[i].AsString(), items[i+1])
	}
	return object, nil
}
