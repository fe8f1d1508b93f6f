package fakeworker

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"strconv"
	"strings"
)

const maxArgumentDepth = 64

// spellArguments writes a JSON object again as Python's json.dumps does. That makes a call the same
// tokens here as on the real server, however the rule spaced or escaped it.
func spellArguments(text string) (string, error) {
	var root node
	if err := json.Unmarshal([]byte(cmp.Or(text, "{}")), &root.raw); err != nil {
		return "", fmt.Errorf("they are not JSON: %w", err)
	}
	if err := root.want(root.raw[0] == '{', "an object"); err != nil {
		return "", fmt.Errorf("they %w", err)
	}
	return spellValue(root, 1)
}

func spellValue(n node, depth int) (string, error) {
	switch n.raw[0] {
	case '{', '[':
		return spellMembers(n, depth)
	case '"':
		text, err := parseText(n)
		if err != nil {
			return "", fmt.Errorf("a string %w", err)
		}
		return spellText(text), nil
	case 't', 'f', 'n':
		return string(n.raw), nil
	}
	return spellNumber(n.raw)
}

func spellMembers(n node, depth int) (string, error) {
	if depth > maxArgumentDepth {
		return "", fmt.Errorf("they are nested more than %d deep", maxArgumentDepth)
	}
	members, m := n.children()
	if m != nil {
		return "", m.err
	}
	spelt := make([]string, len(members))
	for i, member := range members {
		var err error
		if spelt[i], err = spellValue(member, depth+1); err != nil {
			return "", err
		}
		if n.raw[0] == '{' {
			spelt[i] = spellText(member.key) + ": " + spelt[i]
		}
	}
	return string(n.raw[0]) + strings.Join(spelt, ", ") + string(n.raw[len(n.raw)-1]), nil
}

// spellText does not use encoding/json, which escapes U+2028 and U+2029 whatever it is told.
func spellText(text string) string {
	const short, letters = "\"\\\b\f\n\r\t", `"\bfnrt`
	spelt := []byte{'"'}
	for _, b := range []byte(text) {
		if i := strings.IndexByte(short, b); i >= 0 {
			spelt = append(spelt, '\\', letters[i])
		} else if b < ' ' {
			spelt = fmt.Appendf(spelt, `\u%04x`, b)
		} else {
			spelt = append(spelt, b)
		}
	}
	return string(spelt) + `"`
}

func spellNumber(raw []byte) (string, error) {
	if string(raw) == "-0" {
		return "0", nil
	}
	if !bytes.ContainsAny(raw, ".eE") {
		return string(raw), nil
	}
	number, err := strconv.ParseFloat(string(raw), 64)
	switch size := math.Abs(number); {
	case err != nil:
		return "", fmt.Errorf("the number %.40s is too large", raw)
	case size >= 1e16 || size != 0 && size < 1e-4:
		return strconv.FormatFloat(number, 'e', -1, 64), nil
	case number == math.Trunc(number):
		return strconv.FormatFloat(number, 'f', 1, 64), nil
	}
	return strconv.FormatFloat(number, 'f', -1, 64), nil
}
