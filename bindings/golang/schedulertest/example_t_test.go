package schedulertest_test

import (
	"log"
	"slices"
	"testing"
)

// An exampleTest stands in for the test that an example lacks.
type exampleTest struct {
	testing.TB
	cleanups []func()
}

func (*exampleTest) Helper()                           {}
func (*exampleTest) Fatalf(format string, args ...any) { log.Fatalf(format, args...) }
func (e *exampleTest) Cleanup(cleanup func())          { e.cleanups = append(e.cleanups, cleanup) }

func (e *exampleTest) end() {
	for _, cleanup := range slices.Backward(e.cleanups) {
		cleanup()
	}
}
