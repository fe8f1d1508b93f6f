package schedulertest

import (
	"slices"
	"testing"
)

// Replay starts sglang-ref-server as [Start] does, but it has no model and answers from the
// recording at path, which "sglang-scheduler record" made. Its protocol is the recorded engine's.
// A request that was not recorded fails with codes.NotFound, and the error shows the nearest one.
//
// The answers come at once, unless flags ask for the recorded pace, as in
//
//	Replay(t, "testdata/incident.jsonl", "--replay-speed", "1")
//
// [Server.Reset] starts the recording over. The journal works as usual, and rules are refused.
func Replay(t testing.TB, path string, flags ...string) *Server {
	t.Helper()
	return Start(t, slices.Concat([]string{"--replay", path}, flags)...)
}
