package fakeworker

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
)

// setKey puts one key of a script file into rule. The keys are the message's fields, with text and
// tokens in place of outputs. protojson alone would take more than the real server does, such as "2"
// for 2.
func setKey(rule *adminpb.Rule, member node) error {
	message := rule.ProtoReflect()
	field := message.Descriptor().Fields().ByName(protoreflect.Name(member.key))
	isOutput := member.key == "text" || member.key == "tokens"
	var err error
	switch {
	case !isOutput && (field == nil || member.key == "outputs"):
		return fmt.Errorf("%.80q is not a known key", member.key)
	case string(member.raw) == "null":
	case isOutput && rule.Outputs != nil:
		return errors.New("text and tokens exclude each other")
	case isOutput:
		rule.Outputs, err = parseOutputs(member)
	case member.key == "tool_calls":
		rule.ToolCalls, err = parseList(member, parseCall)
	case member.key == "logprobs":
		rule.Logprobs, err = parseLogprobs(member)
	case member.key == "embedding":
		rule.Embedding, err = parseFilledList(member, parseNumber)
	case member.key == "load":
		rule.Load, err = parseLoad(member)
	default:
		err = setField(message, field, member)
	}
	if err != nil {
		return fmt.Errorf("%s %w", member.key, err)
	}
	return nil
}

// setField sets a scalar or a list of counts.
func setField(message protoreflect.Message, field protoreflect.FieldDescriptor, n node) error {
	if field.IsList() {
		counts, err := parseList(n, parseCount)
		for _, count := range counts {
			message.Mutable(field).List().Append(protoreflect.ValueOfUint32(count))
		}
		return err
	}
	value, err := parseScalar(n, field.Kind())
	if err == nil {
		message.Set(field, protoreflect.ValueOf(value))
	}
	return err
}

func parseScalar(n node, kind protoreflect.Kind) (any, error) {
	switch kind {
	case protoreflect.StringKind:
		text, err := parseText(n)
		if n.key == "status" {
			text = strings.ToUpper(text)
		}
		return text, err
	case protoreflect.BoolKind:
		return n.raw[0] == 't', n.want(n.raw[0] == 't' || n.raw[0] == 'f', "true or false")
	case protoreflect.DoubleKind:
		return parseNumber(n)
	}
	return parseCount(n)
}

func parseList[T any](n node, parse func(node) (T, error)) ([]T, error) {
	if err := n.want(n.raw[0] == '[', "a list"); err != nil {
		return nil, err
	}
	entries, _ := n.children()
	values := make([]T, len(entries))
	for i, entry := range entries {
		var err error
		if values[i], err = parse(entry); err != nil {
			return nil, err
		}
	}
	return values, nil
}

func parseNumber(n node) (float64, error) {
	number, err := strconv.ParseFloat(string(n.raw), 64)
	return number, n.want(err == nil, "a number")
}

func parseCount(n node) (uint32, error) {
	count, err := strconv.ParseInt(string(n.raw), 10, 64)
	return uint32(count), n.want(err == nil && count >= 0 && count <= math.MaxUint32, "a whole number from 0 to 4294967295")
}

// parseText refuses half of a surrogate pair, which encoding/json would replace in silence.
func parseText(n node) (string, error) {
	var text wrapperspb.StringValue
	err := protojson.Unmarshal(n.raw, &text)
	return text.Value, n.want(err == nil, "text")
}

func (n node) want(isRight bool, kind string) error {
	if isRight {
		return nil
	}
	return fmt.Errorf("must be %s, got %.80s", kind, n.raw)
}
