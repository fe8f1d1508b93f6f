package pool_test

import (
	"os"
	"regexp"
	"strings"
	"testing"
)

func TestTheGuidesCodeIsFromTheExample(t *testing.T) {
	example := strings.ReplaceAll(string(must(os.ReadFile("example_test.go"))), "\n\t", "\n")
	guide := string(must(os.ReadFile("../../../docs/guides/go-pool.md")))
	blocks := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(guide, -1)
	if len(blocks) != 1 || !strings.Contains(example, blocks[0][1]) {
		t.Errorf("the guide's code is not in the example: %q", blocks)
	}
}
