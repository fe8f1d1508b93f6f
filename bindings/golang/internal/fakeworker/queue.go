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
func (c *openCall) takePlaces(samples int, priority float64) *ending {
	if c.isOver() {
		return nil
	}
	w, granted := c.w, make(chan struct{})
	w.mu.Lock()
	holding, waiting := w.claims()
	if len(waiting)-max(0, w.config.MaxRunning-placesOf(holding)) >= w.config.MaxQueued {
		w.mu.Unlock()
		message := fmt.Sprintf("the queue is full: at most %d requests may wait", w.config.MaxQueued)
		return &ending{"error", message, status.Error(codes.ResourceExhausted, message)}
	}
	c.journaled.claim = claim{priority: priority, granted: granted}
	if c.journaled.mayStall {
		c.journaled.claim.places = samples
	}
	w.grantPlaces()
	w.mu.Unlock()
	c.await(granted)
	return nil
}

// grantPlaces lets waiting calls in, by priority and then arrival. As in the real engine, a call
// gets past those of a lower priority even if they hold every place.
func (w *worker) grantPlaces() {
	if w.resumed != nil {
		return
	}
	holding, waiting := w.claims()
	slices.SortStableFunc(waiting, func(a, b *claim) int { return cmp.Compare(b.priority, a.priority) })
	for _, next := range waiting {
		ahead := slices.DeleteFunc(slices.Clone(holding), func(c *claim) bool { return c.priority < next.priority })
		if placesOf(ahead) >= w.config.MaxRunning {
			return
		}
		close(next.granted)
		next.granted = nil
		if next.places > 0 {
			holding = append(holding, next)
		}
	}
}

// claims leaves out aborted calls, so that their places are free as soon as the abort returns.
func (w *worker) claims() (holding, waiting []*claim) {
	for _, c := range w.journal.open {
		switch {
		case c.aborted.Err() != nil:
		case c.claim.granted != nil:
			waiting = append(waiting, &c.claim)
		case c.claim.places > 0:
			holding = append(holding, &c.claim)
		}
	}
	return holding, waiting
}

func placesOf(claims []*claim) (places int) {
	for _, c := range claims {
		places += c.places
	}
	return places
}
