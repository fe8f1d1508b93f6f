package scheduler

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"math"
	"sync"
	"time"
)

// More calls than this for one request would crowd out a connection's others.
const maxCopies = 1024

// copies holds a call for each sample of a request, where a protocol's call has only one. Where they
// can, they share the request's id, so one Abort from any client ends them all.
type copies []generateCall

// encode returns the call that gets all of g's samples.
func (l *link) encode(g *generation) (generateCall, error) {
	if !l.OneSamplePerCall || g.samples() == 1 {
		return l.codec.encodeGenerate(l, g)
	}
	if err := atMost(l, "N", g.samples(), maxCopies); err != nil {
		return nil, err
	}
	calls := make(copies, g.samples())
	for index := range calls {
		one := g.copyFor(index)
		one.RequestID = l.idOfCopy(g.RequestID, index)
		var err error
		if calls[index], err = l.codec.encodeGenerate(l, one); err != nil {
			return nil, err
		}
	}
	return calls.send, nil
}

// idOfCopy always gives the first copy the request's own id, so that an Abort finds it.
func (l *link) idOfCopy(requestID string, index int) string {
	if !l.CopiesNeedOwnIDs || index == 0 {
		return requestID
	}
	return fmt.Sprintf("%s-%d", requestID, index)
}

// copyFor returns the request for one of g's samples. Only the first scores the prompt.
func (g generation) copyFor(index int) *generation {
	g.N = 1
	if g.Seed != nil {
		g.Seed = Ptr(int((int64(*g.Seed) + int64(index)) & math.MaxInt32))
	}
	if index > 0 {
		g.Logprobs, g.PromptLogprobs, g.PromptLogprobsFrom = g.wantsLogprobs(), false, 0
	}
	return &g
}

// send is a generateCall. The copies are retried together, and only until one of them has answered.
func (c copies) send(ctx context.Context, l *link) iter.Seq2[update, error] {
	return func(yield func(update, error) bool) {
		for retries, heard := 0, false; ; retries++ {
			err := c.interleave(ctx, l.withoutRetries(), func(u update) bool {
				heard = true
				return yield(u, nil)
			})
			if err == nil {
				return
			}
			if failure := new(ServerError); !heard && errors.As(err, &failure) && failure.original != nil {
				err = pauseBeforeRetry(ctx, err, retries, l.maxRetries)
			}
			if err != nil {
				yield(update{}, err)
				return
			}
		}
	}
}

// An arrival is a copy's next update, or else its end.
type arrival struct {
	update
	isEnd bool
	err   error
}

// interleave passes on the copies' updates as they come, until all have ended, one fails or take
// returns false. Each copy has a goroutine, so that one which waits for its turn on the connection
// or the server holds up no other. None outlives it.
func (c copies) interleave(ctx context.Context, l *link, take func(update) bool) error {
	var readers sync.WaitGroup
	defer readers.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	// The buffer spares the readers and this loop a wake-up for each message.
	arrivals, left := make(chan arrival, 64), make(chan struct{})
	defer close(left)
	for index, call := range c {
		readers.Go(func() { forward(call(ctx, l), index, arrivals, left) })
	}

	// An abort misses a copy that has not yet reached the server. So once one copy is aborted, this
	// loop waits only so long for the rest. A slow caller's time does not count.
	isAborted, patience := false, abortGrace
	for running := len(c); running > 0; {
		var next arrival
		if isAborted && len(arrivals) == 0 {
			since := time.Now()
			select {
			case next = <-arrivals:
				patience -= time.Since(since)
			case <-time.After(patience):
				return errAbandoned
			}
		} else {
			next = <-arrivals
		}
		switch {
		case next.err != nil:
			return next.err
		case next.isEnd:
			running--
		case !take(next.update):
			return nil
		}
		isAborted = isAborted || next.finish != nil && next.finish.reason == aborted
	}
	return nil
}

// forward sends one copy's updates as those of sample index, and then its end.
func forward(updates iter.Seq2[update, error], index int, arrivals chan<- arrival, left <-chan struct{}) {
	send := func(next arrival) bool {
		select {
		case arrivals <- next:
			return true
		case <-left:
			return false
		}
	}
	for u, err := range updates {
		if u.index = index; index > 0 {
			u.cachedTokens = 0 // It may have found the first copy's prompt in the cache.
		}
		if !send(arrival{update: u, err: err}) || err != nil {
			return
		}
	}
	send(arrival{isEnd: true})
}
