package fakeworker

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/encoding/unicode/utf32"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
)

func read(t *testing.T, content string) (*adminpb.SetScriptRequest, error) {
	path := filepath.Join(t.TempDir(), "rules.json")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	parsed, err := readScript(path)
	message := &adminpb.SetScriptRequest{}
	for _, rule := range parsed.rules {
		message.Rules = append(message.Rules, rule.Rule)
	}
	return message, err
}

// tests/go/test_script_files.py holds the real server's reader to the same cases.
func TestScriptFilesAreReadAsTheRealServerReadsThem(t *testing.T) {
	var cases []struct {
		File, Names string
		Line        int
		Script      json.RawMessage
	}
	data, _ := os.ReadFile("testdata/script_files.json")
	if err := json.Unmarshal(data, &cases); err != nil {
		t.Fatal(err)
	}
	for _, each := range cases {
		got, err := read(t, each.File)
		if want := new(adminpb.SetScriptRequest); each.Line == 0 {
			if protojson.Unmarshal(each.Script, want) != nil || err != nil || !proto.Equal(got, want) {
				t.Errorf("%q gave %v, %v", each.File, got, err)
			}
		} else if _, problem, _ := strings.Cut(fmt.Sprint(err), fmt.Sprintf(", line %d: ", each.Line)); !strings.Contains(problem, each.Names) {
			t.Errorf("%q gave %v, want %s on line %d", each.File, err, each.Names, each.Line)
		}
	}
}

func TestScriptFilesMayHaveAnyOfJSONsEncodings(t *testing.T) {
	for _, form := range append([]encoding.Encoding{unicode.UTF8BOM}, append(unicode.All, utf32.All...)...) {
		content, _ := form.NewEncoder().String(`{"version": 1, "rules": [{"prompt": "é😀"}]}`)
		if got, err := read(t, content); err != nil || got.Rules[0].GetPrompt() != "é😀" {
			t.Errorf("%v gave %v, %v", form, got, err)
		}
	}
	if _, err := read(t, "{\"version\": 1, \"rules\": [{\"prompt\": \"\xe9\"}]}"); err == nil || !strings.Contains(err.Error(), "not UTF-8") {
		t.Errorf("Latin-1 gave %v", err)
	}
}

func TestScriptFilesHaveLimits(t *testing.T) {
	for _, excess := range []int{0, 1} {
		const empty = `{"version": 1, "rules": []}`
		_, bySize := read(t, empty+strings.Repeat(" ", maxScriptBytes-len(empty)+excess))
		_, byCount := read(t, `{"version": 1, "rules": [{}`+strings.Repeat(",{}", maxRules-1+excess)+"]}")
		if isOver := excess > 0; (bySize != nil) != isOver || (byCount != nil) != isOver {
			t.Errorf("%d over the limits gave %v and %v", excess, bySize, byCount)
		}
	}
}
