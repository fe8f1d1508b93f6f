package fakeworker

// These are the keys of a script file whose values have a shape of their own.

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
)

// parseOutputs takes one sample's output, or a list with one for each sample.
func parseOutputs(n node) ([]*adminpb.Output, error) {
	if n.key == "text" {
		return parseEachSample(n, n.raw[0] == '[', func(n node) (*adminpb.Output, error) {
			text, err := parseText(n)
			return &adminpb.Output{Content: &adminpb.Output_Text{Text: text}}, err
		})
	}
	return parseEachSample(n, n.holdsLists(), func(n node) (*adminpb.Output, error) {
		ids, err := parseList(n, parseCount)
		return &adminpb.Output{Content: &adminpb.Output_Tokens{Tokens: &adminpb.TokenIds{Ids: ids}}}, err
	})
}

// parseLogprobs takes a number, a list of them, or such a list for each sample.
func parseLogprobs(n node) ([]*adminpb.Logprobs, error) {
	if n.raw[0] != '[' {
		value, err := parseNumber(n)
		return []*adminpb.Logprobs{{Values: []float64{value}}}, err
	}
	return parseEachSample(n, n.holdsLists(), func(n node) (*adminpb.Logprobs, error) {
		values, err := parseFilledList(n, parseNumber)
		return &adminpb.Logprobs{Values: values}, err
	})
}

func parseEachSample[T any](n node, isList bool, parse func(node) (T, error)) ([]T, error) {
	if isList {
		return parseFilledList(n, parse)
	}
	value, err := parse(n)
	return []T{value}, err
}

func parseFilledList[T any](n node, parse func(node) (T, error)) ([]T, error) {
	values, err := parseList(n, parse)
	if err == nil && len(values) == 0 {
		return nil, errors.New("must not be empty")
	}
	return values, err
}

func (n node) holdsLists() bool {
	if n.raw[0] != '[' {
		return false
	}
	entries, _ := n.children()
	return len(entries) > 0 && entries[0].raw[0] == '['
}

// parseCall takes the arguments as an object, or as text that holds one.
func parseCall(n node) (*adminpb.ToolCall, error) {
	call := &adminpb.ToolCall{}
	err := eachKey(n, []string{"name", "arguments"}, func(member node) (err error) {
		switch {
		case member.key == "name":
			call.Name, err = parseText(member)
		case member.raw[0] == '"':
			call.ArgumentsJson, err = parseText(member)
		default:
			call.ArgumentsJson = string(member.raw)
		}
		return err
	})
	if spelt, bad := spellArguments(call.ArgumentsJson); bad == nil { // checkRule reports the others.
		call.ArgumentsJson = spelt
	}
	return call, err
}

func parseLoad(n node) (*adminpb.ReportedLoad, error) {
	load := &adminpb.ReportedLoad{}
	message, keys := load.ProtoReflect(), []string{"running", "waiting", "waiting_tokens", "token_usage", "tokens_per_s"}
	return load, eachKey(n, keys, func(member node) error {
		return setField(message, message.Descriptor().Fields().ByName(protoreflect.Name(member.key)), member)
	})
}

// eachKey visits those members of an object that are not null.
func eachKey(n node, known []string, visit func(node) error) error {
	if err := n.want(n.raw[0] == '{', "an object"); err != nil {
		return err
	}
	members, m := n.children()
	if m != nil {
		return fmt.Errorf("has a mistake: %w", m.err)
	}
	for _, member := range members {
		if !slices.Contains(known, member.key) {
			return fmt.Errorf("has the key %.80q, which is not among %s", member.key, strings.Join(known, ", "))
		}
		if string(member.raw) != "null" {
			if err := visit(member); err != nil {
				return fmt.Errorf("%s %w", member.key, err)
			}
		}
	}
	return nil
}
