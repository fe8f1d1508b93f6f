package jsonvalue_test

import (
	"strings"
	"testing"

	"example.com/sglang-scheduler/bindings/golang/chat/internal/jsonvalue"
)

func TestOrderAndDigitsSurvive(t *testing.T) {
	const text = `{"z":[123456789012345678901234567890,1.0,-1e400],"a":{"<é>":"\"\\\n\u0001"},"m":[null,true,{},[]]}`
	if value, err := jsonvalue.Parse(" " + text + "\n"); err != nil || jsonvalue.Encode(value) != text {
		t.Errorf("got %s and %v", jsonvalue.Encode(value), err)
	}
}

func TestWhatIsNotJSONIsRefused(t *testing.T) {
	for _, text := range []string{"", "{", "{} {}", "{1: 2}", strings.Repeat("[", 1<<20)} {
		if value, err := jsonvalue.Parse(text); err == nil {
			t.Errorf("%.20q gave %v", text, value)
		}
	}
}
