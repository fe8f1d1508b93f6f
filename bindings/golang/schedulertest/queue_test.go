package schedulertest_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/structpb"

	"example.com/sglang-scheduler/bindings/golang/admin"
	"example.com/sglang-scheduler/bindings/golang/schedulertest"
)

const saidA = "0:a 0=a/stop OK"

func stallsAfter(tokens int) rule {
	return rule{Prompt: "hi", Tokens: ids("a"), StallAfterTokens: &tokens}
}

func TestFixtureWithRoomForTwoRefusesFourOfSixStalledCalls(t *testing.T) {
	onEach(t, with("--max-running-requests=2", "--max-queued-requests", "0"), func(t *testing.T, server *schedulertest.Server) {
		ctx := t.Context()
		for _, tokens := range []int{0, 1} {
			server.Reset()
			server.Script(stallsAfter(tokens))
			for i := range 6 {
				begin(ctx, t, server, id(fmt.Sprint(i)))
			}
			outcomes := server.WaitFor(admin.Counts{Ended: 4, Stalled: 2}).Outcomes()
			slices.Sort(outcomes)
			if !slices.Equal(outcomes, append(slices.Repeat([]admin.Outcome{admin.Error}, 4), admin.Stalled, admin.Stalled)) {
				t.Errorf("after %d tokens the calls are %v", tokens, outcomes)
			}
			begin(ctx, t, server, prompt("other")).expect(t, "ResourceExhausted")
			server.ReleaseStalls()
			server.WaitFor(admin.Counts{Ended: 7})
			begin(ctx, t, server, prompt("other"), limit(0)).expect(t, "0=/length OK")
		}

		// Each sample keeps a place, and a fault that is due at once needs none.
		server.Script(stallsAfter(0), rule{Prompt: "cut", CutAfterTokens: at(0)})
		begin(ctx, t, server, id("both"), n(2))
		server.WaitFor(admin.Counts{Stalled: 1})
		begin(ctx, t, server).expect(t, "ResourceExhausted")
		begin(ctx, t, server, prompt("cut")).expect(t, "OK")
	})
}

func TestFixtureQueuesCallsBehindAStall(t *testing.T) {
	onEach(t, with("--max-running-requests=1", "--max-queued-requests=2"), func(t *testing.T, server *schedulertest.Server) {
		ctx, client := t.Context(), server.Client()
		awaitWaiting := func(want int) {
			t.Helper()
			ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
			defer cancel()
			for must(client.Loads(ctx))[0].WaitingRequests != want {
				time.Sleep(time.Millisecond)
			}
		}
		server.Script(stallsAfter(1), rule{Tokens: ids("a")})
		first := begin(ctx, t, server, id("first"))
		server.WaitFor(admin.Counts{Stalled: 1})

		last := begin(ctx, t, server, id("last"), prompt("no stall"))
		awaitWaiting(1)
		aborted := begin(ctx, t, server)
		awaitWaiting(2)
		begin(ctx, t, server, id("refused")).expect(t, "ResourceExhausted")
		if got := must(client.Loads(ctx))[0]; got.RunningRequests != 1 || got.MaxRunningRequests != 1 {
			t.Errorf("the load is %+v", got)
		}
		abort(ctx, t, server)
		aborted.expect(t, "0=/abort OK")
		awaitWaiting(1)
		leaving, leave := context.WithCancel(ctx)
		defer leave()
		begin(leaving, t, server, id("urgent"), sampling(&params{CustomParams: must(structpb.NewStruct(map[string]any{"priority": 1}))}))
		awaitWaiting(2)

		if released := server.ReleaseStalls(); released != 1 {
			t.Errorf("%d calls were stalled", released)
		}
		first.expect(t, saidA)
		server.WaitFor(admin.Counts{Stalled: 1})
		awaitWaiting(1) // The urgent call went first, and now holds the place.
		leave()
		last.expect(t, saidA)
		expectOutcomes(t, server, admin.Finished, admin.Finished, admin.Aborted, admin.Error, admin.Cancelled)

		// Calls that stall at once fill the queue too, and are not refused later.
		server.Reset()
		server.Script(stallsAfter(0))
		calls := []call{begin(ctx, t, server, id("a")), begin(ctx, t, server, id("b")), begin(ctx, t, server, id("c"))}
		server.WaitFor(admin.Counts{Stalled: 3})
		awaitWaiting(2)
		begin(ctx, t, server).expect(t, "ResourceExhausted")
		server.ReleaseStalls()
		for _, each := range calls {
			each.expect(t, saidA)
		}
	})
}
