// Package pool spreads calls over a handful of workers that serve one model, in any mix of protocols.
//
// A [Pool] has the calls of [scheduler.Client], and text.NewClientOn puts text and chat on top of it.
// It checks each worker's health in the background, and sends a call to the least loaded worker or to
// the one that has seen the prompt's prefix. If that worker fails before the first token, the call
// goes to another at once. After the first token, a failure is the caller's to handle.
package pool

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// Dial waits this long for the other workers once one is ready, so that a silent one cannot hold it up.
const stragglerWait = time.Second

// A Pool sends each call to one of its workers. It is safe for concurrent use. Until it is closed, it
// keeps two goroutines for each worker.
type Pool struct {
	settings
	// ctx ends when the pool is closed.
	ctx    context.Context
	cancel context.CancelFunc

	// mu guards the fields below, and those that change in every worker, connection and call.
	mu      sync.Mutex
	workers []*worker
	// model is what the workers that were let in have said of their model.
	model model
	// named holds the running calls that have a request id.
	named map[*call]struct{}
	// turn rotates the choice among equally loaded workers.
	turn int
	// changed is closed and replaced after each check of a worker.
	changed chan struct{}
}

// Dial returns a pool of the workers at targets, which are written as for [scheduler.Dial]. It waits
// for each one's first check, but only until ctx ends or one has been ready for a second.
//
// A worker that is down is no error, and is used once it is up. Dial fails for a bad or repeated
// target, and with [ErrDifferentModel] if the workers that answer disagree on the model.
func Dial(ctx context.Context, targets []string, options ...Option) (*Pool, error) {
	s, err := settingsOf(options)
	if err != nil {
		return nil, err
	}
	p := &Pool{settings: s, named: map[*call]struct{}{}, changed: make(chan struct{})}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	if err := p.admit(ctx, targets); err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

func (p *Pool) admit(ctx context.Context, targets []string) error {
	for _, target := range targets {
		if _, err := p.start(target); err != nil {
			return err
		}
	}
	allChecked := func() bool {
		return !slices.ContainsFunc(p.workers, func(w *worker) bool { return w.checksEnded == 0 })
	}
	p.await(ctx, func() bool { return allChecked() || p.anyReady() })
	ctx, cancel := context.WithTimeout(ctx, stragglerWait)
	defer cancel()
	p.await(ctx, allChecked)
	for _, w := range p.Workers() {
		if w.State == Mismatched {
			return w.Err
		}
	}
	return nil
}

// Add adds a worker, and waits for its first check or the end of ctx. As in [Dial], a worker that is
// down is no error. One that serves another model is not added, and the error is [ErrDifferentModel].
func (p *Pool) Add(ctx context.Context, target string) error {
	w, err := p.start(target)
	if err != nil {
		return err
	}
	var found Worker
	p.await(ctx, func() bool {
		found = w.view()
		return w.checksEnded > 0 || w.ctx.Err() != nil
	})
	if found.State == Mismatched {
		w.stop()
		<-w.gone
		return found.Err
	}
	if p.ctx.Err() != nil {
		return ErrClosed
	}
	return nil
}

// Drain gives a worker no more calls, waits for those that it has, and removes it. If ctx ends first,
// Drain returns its error. The calls then go on, and the worker is removed after the last.
func (p *Pool) Drain(ctx context.Context, target string) error {
	p.mu.Lock()
	w := p.find(target)
	if w != nil {
		w.state, w.err = Draining, nil
		w.stop()
	}
	p.mu.Unlock()
	if w == nil {
		return fmt.Errorf("pool: there is no worker %q", target)
	}
	select {
	case <-w.gone:
		return nil
	case <-ctx.Done():
		return fmt.Errorf("pool: %s still has calls: %w", target, context.Cause(ctx))
	}
}

// Close cancels the calls in progress, closes every connection, and waits for the pool's goroutines.
// Those calls and later ones fail with [ErrClosed]. The error is always nil.
func (p *Pool) Close() error {
	p.mu.Lock()
	p.cancel()
	workers := slices.Clone(p.workers)
	p.mu.Unlock()
	for _, w := range workers {
		<-w.gone
	}
	return nil
}

// Workers returns the state of each worker, in the order in which they were added.
func (p *Pool) Workers() []Worker {
	p.mu.Lock()
	defer p.mu.Unlock()
	views := make([]Worker, len(p.workers))
	for i, w := range p.workers {
		views[i] = w.view()
	}
	return views
}

// WaitUntilReady returns once a worker is ready. If ctx ends first, the error is [ErrNoWorker], and
// says what is wrong with each.
func (p *Pool) WaitUntilReady(ctx context.Context) error {
	if p.await(ctx, p.anyReady) {
		return nil
	}
	return p.exhausted(nil)
}

// Health reports the pool as healthy while a worker is ready. It answers from the last checks, and
// sends nothing.
func (p *Pool) Health(context.Context) (scheduler.Health, error) {
	if p.ctx.Err() != nil {
		return scheduler.Health{}, ErrClosed
	}
	workers, ready := p.Workers(), 0
	for _, w := range workers {
		if w.State == Ready {
			ready++
		}
	}
	return scheduler.Health{Healthy: ready > 0, Message: fmt.Sprintf("%d of %d workers are ready", ready, len(workers))}, nil
}

// start registers a worker and begins to watch it.
func (p *Pool) start(target string) (*worker, error) {
	// A client connects only on first use, so this checks the target and the options and sends nothing.
	client, err := scheduler.Dial(target, p.clientOptions...)
	if err != nil {
		return nil, fmt.Errorf("pool: %w", err)
	}
	client.Close()

	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil {
		return nil, ErrClosed
	}
	if p.find(target) != nil {
		return nil, fmt.Errorf("pool: the worker %q is in the pool already", target)
	}
	w := &worker{
		target: target, hash: hashText(target), state: Down, err: errors.New("it has not answered yet"),
		wakeUp: make(chan struct{}, 1), gone: make(chan struct{}),
	}
	w.ctx, w.stop = context.WithCancel(p.ctx)
	p.workers = append(p.workers, w)
	go p.watch(w)
	return w, nil
}

// find returns nil if no worker has this target. The caller holds mu.
func (p *Pool) find(target string) *worker {
	if i := slices.IndexFunc(p.workers, func(w *worker) bool { return w.target == target }); i >= 0 {
		return p.workers[i]
	}
	return nil
}

// anyReady reports whether a worker takes calls. The caller holds mu.
func (p *Pool) anyReady() bool {
	return slices.ContainsFunc(p.workers, func(w *worker) bool { return w.state == Ready })
}

// await runs isDone under mu after each change. It returns false if ctx ends or the pool closes first.
func (p *Pool) await(ctx context.Context, isDone func() bool) bool {
	for p.ctx.Err() == nil {
		p.mu.Lock()
		done, changed := isDone(), p.changed
		p.mu.Unlock()
		if done {
			return true
		}
		select {
		case <-changed:
		case <-p.ctx.Done():
		case <-ctx.Done():
			return false
		}
	}
	return false
}

// announce wakes everyone in await. The caller holds mu.
func (p *Pool) announce() {
	close(p.changed)
	p.changed = make(chan struct{})
}
