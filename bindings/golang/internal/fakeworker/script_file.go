package fakeworker

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/encoding/unicode/utf32"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
)

const (
	scriptVersion  = "1"
	maxScriptBytes = 16 << 20
)

// readScript reads the file of --script, whose format docs/guides/testing.md describes.
func readScript(path string) (script, error) {
	text, err := readText(path)
	if err != nil {
		return script{}, fmt.Errorf("--script %s: %w", path, err)
	}
	rules, m := parseScript(text)
	if m != nil {
		return script{}, fmt.Errorf("--script %s, line %d: %w", path, 1+bytes.Count(text[:m.offset], []byte("\n")), m.err)
	}
	return newScript(rules)
}

func readText(path string) ([]byte, error) {
	if home, err := os.UserHomeDir(); err == nil && strings.HasPrefix(path, "~/") {
		path = filepath.Join(home, path[2:])
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxScriptBytes+1))
	if err != nil {
		return nil, err
	}
	if len(data) > maxScriptBytes {
		return nil, fmt.Errorf("it is larger than %d MiB", maxScriptBytes>>20)
	}
	if data, err = encodingOf(data).NewDecoder().Bytes(data); err != nil || !utf8.Valid(data) {
		return nil, errors.New("it is not UTF-8 or UTF-16 text")
	}
	return []byte(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(strings.TrimLeft(string(data), "\uFEFF"))), nil
}

// encodingOf follows RFC 4627, as the real server does: JSON begins with a byte order mark or ASCII.
func encodingOf(data []byte) encoding.Encoding {
	switch head := string(data[:min(4, len(data))]); {
	case len(head) < 4:
	case head[:2] == "\x00\x00":
		return utf32.UTF32(utf32.BigEndian, utf32.IgnoreBOM)
	case head[2:] == "\x00\x00":
		return utf32.UTF32(utf32.LittleEndian, utf32.IgnoreBOM)
	case head[0] == 0, head[:2] == "\xfe\xff":
		return unicode.UTF16(unicode.BigEndian, unicode.IgnoreBOM)
	case head[1] == 0, head[:2] == "\xff\xfe":
		return unicode.UTF16(unicode.LittleEndian, unicode.IgnoreBOM)
	}
	return encoding.Nop
}

// A mistake is a fault at a place in the file.
type mistake struct {
	offset int
	err    error
}

// A node is a JSON value, with its place in the file and its key if it has one.
type node struct {
	key    string
	raw    json.RawMessage
	offset int
}

func (n node) mistake(format string, values ...any) *mistake {
	return &mistake{n.offset, fmt.Errorf(format, values...)}
}

// children returns the members of a valid object or list.
func (n node) children() (children []node, _ *mistake) {
	decoder, seen := json.NewDecoder(bytes.NewReader(n.raw)), map[string]bool{}
	for decoder.Token(); decoder.More(); {
		var child node
		if n.raw[0] == '{' {
			start := decoder.InputOffset()
			decoder.Token()
			key := node{raw: bytes.TrimLeft(n.raw[start:decoder.InputOffset()], ", \t\r\n"), offset: n.offset + int(decoder.InputOffset())}
			var err error
			if child.key, err = parseText(key); err != nil {
				return nil, key.mistake("a key %w", err)
			}
		}
		decoder.Decode(&child.raw)
		child.offset = n.offset + int(decoder.InputOffset()) - len(child.raw)
		if n.raw[0] == '{' && seen[child.key] {
			return nil, child.mistake("%.80q is given twice", child.key)
		}
		children, seen[child.key] = append(children, child), true
	}
	return children, nil
}

func parseScript(text []byte) ([]*adminpb.Rule, *mistake) {
	var root node
	if err := json.Unmarshal(text, &root.raw); err != nil {
		var syntax *json.SyntaxError
		errors.As(err, &syntax)
		return nil, node{offset: max(0, int(syntax.Offset)-1)}.mistake("this is not JSON: %w", err)
	}
	root.offset = bytes.IndexByte(text, root.raw[0])
	if root.raw[0] != '{' {
		return nil, root.mistake(`it must be an object like {"version": %s, "rules": [...]}`, scriptVersion)
	}
	members, m := root.children()
	version := node{raw: []byte("nothing"), offset: root.offset}
	list := version
	var unknown *mistake
	for _, member := range members {
		switch member.key {
		case "version":
			version = member
		case "rules":
			list = member
		default:
			unknown = cmp.Or(unknown, member.mistake("%.80q is not a known key", member.key))
		}
	}
	if m == nil && string(version.raw) != scriptVersion {
		m = version.mistake("version must be %s, got %.80s", scriptVersion, version.raw)
	}
	if m = cmp.Or(m, unknown); m != nil {
		return nil, m
	}
	return parseRules(list)
}

func parseRules(list node) (rules []*adminpb.Rule, _ *mistake) {
	if list.raw[0] != '[' {
		return nil, list.mistake("rules must be a list of objects")
	}
	entries, _ := list.children()
	for _, entry := range entries {
		if entry.raw[0] != '{' {
			return nil, list.mistake("rules must be a list of objects")
		}
		members, m := entry.children()
		if m != nil {
			return nil, m
		}
		rule := &adminpb.Rule{}
		for _, member := range members {
			if err := setKey(rule, member); err != nil {
				return nil, member.mistake("%w", err)
			}
		}
		if err := checkRule(rule); err != nil {
			// Point at the first key that the error names.
			for word := range strings.FieldsSeq(strings.ReplaceAll(err.Error(), ",", "")) {
				if i := slices.IndexFunc(members, func(member node) bool { return member.key == word }); i >= 0 {
					return nil, members[i].mistake("%w", err)
				}
			}
			return nil, entry.mistake("%w", err)
		}
		rules = append(rules, rule)
	}
	return rules, nil
}
