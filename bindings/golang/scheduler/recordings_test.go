//go:build realserver

package scheduler_test

import (
	"cmp"
	"encoding/json"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/schedulertest"
)

const (
	recordings = "../../../tests/recordings/"
	tolerance  = 1e-3 // On a logprob, in float32.
)

// tests/recordings/README.md describes the fields. The Python client must pass the same cases.
type recordedCase struct {
	goldenCase
	Outcomes map[string]object
}

func TestRecordings(t *testing.T) {
	var table struct {
		Version int
		Cases   []recordedCase
	}
	text, err := os.ReadFile(recordings + "cases.json")
	check(t, err)
	check(t, json.Unmarshal(text, &table))
	files, err := filepath.Glob(recordings + "*.jsonl")
	check(t, err)
	if table.Version != 1 || len(table.Cases) == 0 || len(files) == 0 {
		t.Fatalf("version %d with %d cases and %d recordings", table.Version, len(table.Cases), len(files))
	}
	for _, file := range files {
		engine := strings.TrimSuffix(filepath.Base(file), ".jsonl")
		t.Run(engine, func(t *testing.T) {
			server := schedulertest.Replay(t, file)
			for _, each := range table.Cases {
				if want := each.outcomeOn(engine); want != nil {
					t.Run(each.Name, func(t *testing.T) { each.play(t, server.For(t).Client(), want) })
				}
			}
		})
	}
}

func (c recordedCase) outcomeOn(engine string) object {
	for names, outcome := range c.Outcomes {
		if slices.Contains(strings.Fields(names), engine) {
			return outcome
		}
	}
	return c.Outcomes["*"]
}

func (c recordedCase) play(t *testing.T, client *scheduler.Client, want object) {
	var got object
	check(t, json.Unmarshal([]byte(canonical(t, c.outcome(t, client))), &got))

	events, _ := got["events"].([]any)
	slices.SortStableFunc(events, func(a, b any) int { return cmp.Compare(a.([]any)[0].(float64), b.([]any)[0].(float64)) })
	if !agrees(got, want) {
		t.Errorf("got  %s\nwant %s", canonical(t, got), canonical(t, want))
	}
}

// agrees compares JSON values. An outcome need not state the cached tokens or a message.
func agrees(got, want any) bool {
	switch want := want.(type) {
	case object:
		members, ok := got.(object)
		for key := range members {
			_, stated := want[key]
			ok = ok && (stated || key == "cached_tokens" || key == "message")
		}
		for key, member := range want {
			ok = ok && agrees(members[key], member)
		}
		return ok
	case []any:
		items, ok := got.([]any)
		return ok && slices.EqualFunc(items, want, agrees)
	case float64:
		number, ok := got.(float64)
		return ok && math.Abs(number-want) <= tolerance
	}
	return got == want
}
