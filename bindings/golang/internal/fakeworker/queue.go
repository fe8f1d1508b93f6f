package fakeworker

import (
	"cmp"
	"fmt"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A claim is a call's request for running places. The fake computes in no time, so only a call that
// will stall keeps them, and any other just needs one to be free. The worker's lock guards it.
type claim struct {
	priority float64
	// places is how many the call keeps once it has been let in.
	places int
	// granted is nil unless the call waits, and is closed when it is let in.
	granted chan struct{}
}

// takePlaces waits for the call's turn, or for its end. It returns a refusal if the queue is full.
// A call that stalls at once does not wait: its places count as queued until they are free.
func (c *openCall) takePlaces(samples int, priority float64) *ending {
	if failsAtOnce(c.rule) || c.isOver() {
		return nil
	}
	w, own := c.w, claim{priority: priority}
	if c.rule.StallAfterTokens != nil {
		own.places = min(samples, w.config.MaxRunning)
	}
	if !isZero(c.rule.StallAfterTokens) {
		own.granted = make(chan struct{})
	}
	if !w.enqueue(c.journaled, own) {
		message := fmt.Sprintf("the queue is full: at most %d requests may wait", w.config.MaxQueued)
		return &ending{"error", message, status.Error(codes.ResourceExhausted, message)}
	}
	if own.granted != nil {
		c.await(own.granted)
	}
	return nil
}

// enqueue gives the call its claim, and reports whether there was room for it.
func (w *worker) enqueue(c *journaledCall, own claim) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if held, waiting := w.claims(); held+len(waiting)-w.config.MaxRunning >= w.config.MaxQueued {
		return false
	}
	c.claim = own
	w.grantPlaces()
	return true
}

// grantPlaces lets waiting calls in while a place is free, by priority and then arrival.
func (w *worker) grantPlaces() {
	held, waiting := w.claims()
	slices.SortStableFunc(waiting, func(a, b *claim) int { return cmp.Compare(b.priority, a.priority) })
	for _, next := range waiting {
		if w.resumed != nil || held >= w.config.MaxRunning {
			return
		}
		close(next.granted)
		next.granted, held = nil, held+next.places
	}
}

// claims leaves out aborted calls, so that their places are free as soon as the abort returns.
func (w *worker) claims() (held int, waiting []*claim) {
	for _, c := range w.journal.open {
		switch {
		case c.aborted.Err() != nil:
		case c.claim.granted != nil:
			waiting = append(waiting, &c.claim)
		default:
			held += c.claim.places
		}
	}
	return held, waiting
}
