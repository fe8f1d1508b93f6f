package pool_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/pool"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

func TestAThousandStreamsSurviveAKilledWorker(t *testing.T) {
	const streams = 1000
	gate := make(chan struct{})
	mocks := []*mock{newMock(t, gated(gate)), newMock(t, gated(gate)), newMock(t, gated(gate))}
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	p := dial(t, mocks, pool.WithFirstTokenTimeout(time.Hour))
	defer p.Close()
	var running sync.WaitGroup
	for range streams {
		running.Go(func() {
			if tokens, err := stream(t.Context(), p, short); tokens != 3 || err != nil {
				t.Errorf("got %d tokens and %v", tokens, err)
			}
		})
	}
	eventually(t, "all are open", func() bool { return mocks[0].calls.Load()+mocks[1].calls.Load()+mocks[2].calls.Load() == streams })
	for _, w := range p.Workers() {
		if w.Calls != 333 && w.Calls != 334 {
			t.Errorf("the load is uneven: %+v", w)
		}
	}
	mocks[0].kill()
	eventually(t, "all have moved", func() bool { return mocks[1].calls.Load()+mocks[2].calls.Load() == streams })
	close(gate)
	running.Wait()
	if slices.ContainsFunc(p.Workers(), func(w pool.Worker) bool { return w.Calls != 0 }) {
		t.Errorf("calls are left: %+v", p.Workers())
	}
}

func TestAWorkerIsUsedAsSoonAsItIsUp(t *testing.T) {
	m := newMock(t, testserver.Count)
	m.kill()
	p := must(pool.Dial(t.Context(), []string{m.address}, pool.WithHealthInterval(time.Hour)))
	defer p.Close()
	for range 2 {
		waitForState(t, p, 0, pool.Down)
		if w := p.Workers()[0]; w.Err == nil || must(p.Health(t.Context())).Healthy {
			t.Errorf("got %+v", w)
		}
		m.start()
		must(stream(t.Context(), p, short))
		if w := p.Workers()[0]; w != (pool.Worker{Target: m.address, State: pool.Ready, Protocol: scheduler.SGLang}) {
			t.Errorf("got %+v", w)
		}
		m.kill()
	}
}

func TestAnUnhealthyWorkerGetsNoCalls(t *testing.T) {
	sick, well := newMock(t, testserver.Count), newMock(t, testserver.Count)
	p := dial(t, []*mock{sick, well}, pool.WithHealthInterval(5*time.Millisecond))
	sick.unhealthy.Store(true)
	waitForState(t, p, 0, pool.Down)
	for range 4 {
		must(stream(t.Context(), p, short))
	}
	if sick.calls.Load() != 0 {
		t.Error("it got a call")
	}
	sick.unhealthy.Store(false)
	waitForState(t, p, 0, pool.Ready)
}

func TestModelsAreNotMixed(t *testing.T) {
	for want, change := range map[string]func(*mock){
		"serves \"other\"":       func(m *mock) { m.model = "other" },
		"vocabulary of 400":      func(m *mock) { m.vocabSize = 400 },
		"another tokenizer.json": func(m *mock) { m.archive = testserver.TokenizerArchive(map[string]string{"tokenizer.json": "{}"}) },
	} {
		usual, odd := newMock(t, testserver.Count), newMock(t, testserver.Count, change)
		if _, err := pool.Dial(t.Context(), []string{usual.address, odd.address}); !errors.Is(err, pool.ErrDifferentModel) {
			t.Errorf("Dial: got %v", err)
		}
		p := dial(t, []*mock{usual})
		if err := p.Add(t.Context(), odd.address); !errors.Is(err, pool.ErrDifferentModel) || !strings.Contains(err.Error(), want) || len(p.Workers()) != 1 {
			t.Fatalf("Add: got %v and %+v", err, p.Workers())
		}
		waitForState(t, dial(t, []*mock{usual, odd}, pool.WithoutModelCheck()), 1, pool.Ready)

		usual.kill()
		change(usual)
		usual.start()
		waitForState(t, p, 0, pool.Mismatched)
		if _, err := stream(t.Context(), p, short); !errors.Is(err, pool.ErrNoWorker) || !strings.Contains(err.Error(), want) {
			t.Errorf("after a restart: got %v", err)
		}
	}
}

func TestDrainWaitsForItsCalls(t *testing.T) {
	gate := make(chan struct{})
	first, second := newMock(t, gated(gate)), newMock(t, testserver.Count)
	p := dialInOrder(t, first, second)
	done := inBackground(t, stream, p, short)
	eventually(t, "the call arrives", func() bool { return first.calls.Load() == 1 })
	hurried, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	if err := p.Drain(hurried, first.address); !errors.Is(err, context.DeadlineExceeded) || p.Workers()[1].State != pool.Draining {
		t.Errorf("got %v and %+v", err, p.Workers())
	}
	must(stream(t.Context(), p, short))
	close(gate)
	if err := <-done; err != nil || first.calls.Load() != 1 || second.calls.Load() != 1 {
		t.Errorf("got %v", err)
	}
	eventually(t, "it has left", func() bool { return len(p.Workers()) == 1 })
	if err := errors.Join(p.Drain(t.Context(), second.address), p.Add(t.Context(), second.address)); err != nil {
		t.Error(err)
	}
	if p.Drain(t.Context(), first.address) == nil {
		t.Error("an unknown worker was drained")
	}
}

func TestCloseEndsCalls(t *testing.T) {
	m := newMock(t, stall)
	p := dial(t, []*mock{m})
	done := inBackground(t, stream, p, short)
	eventually(t, "the call arrives", func() bool { return m.calls.Load() == 1 })
	p.Close()
	_, later := generate(t.Context(), p, short)
	for _, err := range []error{<-done, later, p.Add(t.Context(), m.address), p.WaitUntilReady(t.Context())} {
		if !errors.Is(err, pool.ErrClosed) {
			t.Errorf("got %v", err)
		}
	}
}

func TestDialRefusesBadInput(t *testing.T) {
	address := newMock(t, stall).address
	for want, option := range map[string]pool.Option{
		"WithPrefixAffinity": pool.WithPrefixAffinity(-1), "WithFirstTokenTimeout": pool.WithFirstTokenTimeout(-1),
		"WithHealthInterval": pool.WithHealthInterval(0), "WithHealthTimeout": pool.WithHealthTimeout(0),
		"nonsense": pool.WithClientOptions(scheduler.WithProtocol("nonsense")), "already": pool.WithoutModelCheck(),
	} {
		if _, err := pool.Dial(t.Context(), []string{address, address}, option); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestAPrefixMovesOnlyWithItsWorker(t *testing.T) {
	mocks := []*mock{newMock(t, testserver.Count), newMock(t, testserver.Count), newMock(t, testserver.Count)}
	p := dial(t, mocks, pool.WithPrefixAffinity(2))
	homes := func(tail uint32) (found []int) {
		for prefix := range uint32(60) {
			must(generate(t.Context(), p, scheduler.Request{InputIDs: []uint32{1, prefix, tail}, MaxNewTokens: scheduler.Ptr(1)}))
			found = append(found, slices.IndexFunc(mocks, func(m *mock) bool { return m.calls.Swap(0) == 1 }))
		}
		return found
	}
	before := homes(1)
	if !slices.Contains(before, 0) || !slices.Contains(before, 1) || !slices.Contains(before, 2) {
		t.Errorf("a worker has no prefix: %v", before)
	}
	p.Drain(t.Context(), mocks[0].address)
	for i, home := range homes(2) {
		if home == 0 || before[i] != 0 && home != before[i] {
			t.Errorf("prefix %d went from worker %d to %d", i, before[i], home)
		}
	}
	p.Add(t.Context(), mocks[0].address)
	if after := homes(3); !slices.Equal(after, before) {
		t.Errorf("got %v, want %v", after, before)
	}
}

func TestAPrefixYieldsUnderImbalance(t *testing.T) {
	mocks := []*mock{newMock(t, stall), newMock(t, stall)}
	p := dial(t, mocks, pool.WithPrefixAffinity(2))
	for calls := int64(1); calls <= 9; calls++ {
		inBackground(t, stream, p, short)
		eventually(t, "the call arrives", func() bool { return mocks[0].calls.Load()+mocks[1].calls.Load() == calls })
		if busiest := max(mocks[0].calls.Load(), mocks[1].calls.Load()); busiest != min(calls, 8) {
			t.Fatalf("of %d calls, one worker has %d", calls, busiest)
		}
	}
}
