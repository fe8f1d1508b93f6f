package pool

import (
	"hash/fnv"
	"math"
	"slices"
	"time"
)

const (
	// A prefix's own worker is passed over once it has this many calls more than twice the least loaded
	// worker has. Below that, a warm cache is worth more than an even load.
	affinitySlack = 8
	// This is roughly how long a token is, for prompts that come as text.
	bytesPerToken = 4
)

// pick returns the connection that should serve c next, or nil if none is left. The caller holds mu.
func (p *Pool) pick(c *call) *connection {
	var room [16]*worker
	candidates := room[:0]
	for _, w := range p.workers {
		if w.state == Ready && !c.hasTried(w) {
			candidates = append(candidates, w)
		}
	}
	// A worker that refuses calls has none, so it would otherwise look like the best.
	now := time.Now()
	isAvoided := func(w *worker) bool { return now.Before(w.current.avoidUntil) }
	if slices.ContainsFunc(candidates, func(w *worker) bool { return !isAvoided(w) }) {
		candidates = slices.DeleteFunc(candidates, isAvoided)
	}
	switch {
	case len(candidates) == 0:
		return nil
	case c.kind == question:
		return candidates[0].current
	case c.prefix != 0:
		return byPrefix(candidates, c.prefix).current
	}
	p.turn = (p.turn + 1) % math.MaxInt32
	return leastLoaded(candidates, p.turn).current
}

// leastLoaded breaks ties by starting its search at turn.
func leastLoaded(workers []*worker, turn int) (best *worker) {
	for i := range workers {
		if w := workers[(turn+i)%len(workers)]; best == nil || w.calls < best.calls {
			best = w
		}
	}
	return best
}

// byPrefix is rendezvous hashing: each prefix ranks the workers in an order of its own. So a worker that
// comes or goes moves only its own prefixes, and separate pools with the same targets agree.
func byPrefix(workers []*worker, prefix uint64) (best *worker) {
	limit := 2*leastLoaded(workers, 0).calls + affinitySlack
	for _, w := range workers {
		if w.calls < limit && (best == nil || mix(w.hash^prefix) > mix(best.hash^prefix)) {
			best = w
		}
	}
	return best
}

// prefixOf hashes the start of a prompt. It returns 0 if the pool does not route by prefix.
func (p *Pool) prefixOf(ids []uint32, text string) (hash uint64) {
	if p.prefixTokens == 0 {
		return 0
	}
	if len(text)/bytesPerToken >= p.prefixTokens {
		text = text[:p.prefixTokens*bytesPerToken]
	}
	hash = hashText(text)
	for _, id := range ids[:min(len(ids), p.prefixTokens)] {
		hash = mix(hash ^ uint64(id))
	}
	return hash | 1
}

func hashText(text string) uint64 {
	hash := fnv.New64a()
	hash.Write([]byte(text))
	return hash.Sum64()
}

// mix is SplitMix64's finalizer, in which every bit of x affects every bit of the result.
func mix(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}
