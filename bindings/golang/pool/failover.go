package pool

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

const (
	// A worker that was full or slow comes last for this long.
	avoidFor = time.Second
	// A call that has no worker left waits at most this long for those that are down to be checked again.
	recheckWait = time.Second
)

// A kind says how a call is routed.
type kind int

const (
	// Work runs the model. It is balanced, and has the first-token timeout.
	work kind = iota
	// A question asks about the model or the server. It goes to the first worker that answers.
	question
)

// A call is one request on its way through the workers. It belongs to the caller's goroutine, except
// for the last two fields, which Abort shares under the pool's mu.
type call struct {
	kind      kind
	requestID string
	// prefix is 0 unless the call sticks to a prefix.
	prefix   uint64
	failures []failure
	// timer runs the first-token timeout of the current try, if there is one.
	timer     *time.Timer
	committed bool

	// on is nil between tries.
	on      *connection
	aborted bool
}

// A try makes a call on one worker.
type try func(ctx context.Context, on *connection) error

func (c *call) hasTried(w *worker) bool {
	return slices.ContainsFunc(c.failures, func(f failure) bool { return f.worker == w })
}

// commit ties the call to its worker, when the first token arrives. It returns false if that token is
// too late, as the try has been cancelled.
func (c *call) commit() bool {
	c.committed = c.committed || c.timer == nil || c.timer.Stop()
	return c.committed
}

// run tries one worker after another, each at most once and with no pause.
func (p *Pool) run(ctx context.Context, c *call, send try) error {
	if c.requestID != "" {
		p.mu.Lock()
		p.named[c] = struct{}{}
		p.mu.Unlock()
		defer func() {
			p.mu.Lock()
			defer p.mu.Unlock()
			delete(p.named, c)
		}()
	}
	for {
		on, err := p.next(ctx, c)
		if err != nil {
			return err
		}
		switch err = p.tryOn(ctx, c, on, send); {
		case err == nil:
			return nil
		case p.ctx.Err() != nil:
			return ErrClosed
		case c.committed || hasPartial(err) || ctx.Err() != nil && err != errSlow:
			return err
		case isWorkersFault(err) || status.Code(err) == codes.Aborted && p.isShuttingDown(ctx, c, on):
			p.avoid(on)
		case !errors.Is(err, errors.ErrUnsupported):
			return err
		}
		c.failures = append(c.failures, failure{on.worker, err})
	}
}

// next reserves a worker for c. Before it gives up, it has the workers that are down checked again,
// because one may have come back since its last check.
func (p *Pool) next(ctx context.Context, c *call) (*connection, error) {
	on, err := p.reserve(ctx, c)
	if on == nil && err == nil {
		p.recheck(ctx, c)
		if on, err = p.reserve(ctx, c); on == nil && err == nil {
			err = p.exhausted(c.failures)
		}
	}
	return on, err
}

// reserve returns neither a connection nor an error if no worker is left.
func (p *Pool) reserve(ctx context.Context, c *call) (*connection, error) {
	if err := ctx.Err(); err != nil {
		err = &scheduler.ServerError{Code: status.FromContextError(err).Code(), Message: err.Error()}
		if cause := context.Cause(ctx); cause != ctx.Err() {
			err = fmt.Errorf("%w: %w", err, cause)
		}
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.ctx.Err() != nil:
		return nil, ErrClosed
	case c.aborted:
		return nil, &scheduler.ServerError{Code: codes.Aborted, Message: "the request was aborted before a worker took it"}
	}
	if c.on = p.pick(c); c.on != nil {
		c.on.calls++
		c.on.worker.calls++
	}
	return c.on, nil
}

func (p *Pool) release(c *call) {
	p.mu.Lock()
	defer p.mu.Unlock()
	c.on.worker.calls--
	if c.on.calls--; c.on.calls == 0 && c.on.unused != nil {
		close(c.on.unused)
	}
	c.on = nil
}

// recheck returns once a worker that c has not tried is ready, or each has failed a new check.
func (p *Pool) recheck(ctx context.Context, c *call) {
	begun := map[*worker]int{}
	p.mu.Lock()
	for _, w := range p.workers {
		if w.state == Down && !c.hasTried(w) {
			begun[w] = w.checksBegun
			w.wake()
		}
	}
	p.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, recheckWait)
	defer cancel()
	p.await(ctx, func() bool {
		allChecked := true
		for w, checks := range begun {
			if w.state == Ready {
				return true
			}
			allChecked = allChecked && w.checksEnded > checks
		}
		return allChecked
	})
}

// tryOn runs send under the first-token timeout, and releases the worker even if the caller panics.
func (p *Pool) tryOn(ctx context.Context, c *call, on *connection, send try) error {
	defer p.release(c)
	if p.firstTokenTimeout == 0 || c.kind != work {
		return send(ctx, on)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	c.timer = time.AfterFunc(p.firstTokenTimeout, func() { cancel(errSlow) })
	defer c.timer.Stop()
	err := send(ctx, on)
	if err != nil && context.Cause(ctx) == errSlow {
		return errSlow
	}
	return err
}

// isShuttingDown reports whether that is why a worker aborted c. A server that is out of time to drain
// aborts the requests that still wait, and only its health tells that from an abort that someone asked for.
func (p *Pool) isShuttingDown(ctx context.Context, c *call, on *connection) bool {
	p.mu.Lock()
	wasAsked := c.aborted
	p.mu.Unlock()
	if wasAsked {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, recheckWait)
	defer cancel()
	return on.checkHealth(ctx) != nil && ctx.Err() == nil
}

// avoid ranks a worker last for a while. Whether it is down is left to a check, since some workers say
// UNAVAILABLE when they are only full.
func (p *Pool) avoid(on *connection) {
	p.mu.Lock()
	defer p.mu.Unlock()
	now := time.Now()
	if now.After(on.avoidUntil) {
		on.worker.wake()
	}
	on.avoidUntil = now.Add(avoidFor)
}
