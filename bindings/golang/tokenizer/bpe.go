package tokenizer

import (
	"bytes"
	"cmp"
	"container/heap"
	"encoding/json"
	"fmt"
	"strings"
)

// bpe is the byte-pair model. It joins neighbours in the order of its merges.
type bpe struct {
	vocab  vocabulary
	merges map[[2]uint32]merge
	// If unknown is nil, whatever the vocabulary lacks is dropped.
	unknown                             *uint32
	fuseUnknown, fallback, ignoreMerges bool
}

type merge struct {
	rank int
	id   uint32
}

func newBPE(spec *modelSpec) (model, vocabulary, error) {
	if spec.Dropout != 0 || spec.Prefix != nil && *spec.Prefix != "" || spec.Suffix != "" {
		return nil, nil, unsupported("model", "BPE with dropout, a subword prefix or a word suffix")
	}
	vocab, unknown, err := spec.readVocabulary()
	if err != nil {
		return nil, nil, err
	}
	m := &bpe{
		vocab: vocab, unknown: unknown,
		fuseUnknown: spec.FuseUnk, fallback: spec.ByteFallback, ignoreMerges: spec.IgnoreMerges,
	}
	pairs, err := parseMerges(spec.Merges)
	if err != nil {
		return nil, nil, fmt.Errorf("its merges are invalid: %w", err)
	}
	m.merges = make(map[[2]uint32]merge, len(pairs))
	for rank, pair := range pairs {
		left, hasLeft := vocab[pair[0]]
		right, hasRight := vocab[pair[1]]
		id, hasBoth := vocab[pair[0]+pair[1]]
		if !hasLeft || !hasRight || !hasBoth {
			return nil, nil, fmt.Errorf("its merge %q needs a token that is not in the vocabulary", pair)
		}
		m.merges[[2]uint32{left, right}] = merge{rank, id}
	}
	return m, vocab, nil
}

// parseMerges takes both "a b" and ["a", "b"].
func parseMerges(data json.RawMessage) (pairs [][2]string, err error) {
	if opening, _, _ := bytes.Cut(data, []byte(`"`)); bytes.Count(opening, []byte("[")) > 1 {
		err = json.Unmarshal(data, &pairs)
		return pairs, err
	}
	var lines []string
	err = json.Unmarshal(data, &lines)
	for _, line := range lines {
		left, right, _ := strings.Cut(line, " ")
		pairs = append(pairs, [2]string{left, right})
	}
	return pairs, err
}

// A symbol is a node in a word's linked list. One that was merged away has next == gone.
type symbol struct {
	id             uint32
	previous, next int
}

const gone = -1

// appendWord merges from a heap, because without a pre-tokenizer a word is the whole text.
func (m *bpe) appendWord(ids []uint32, word string) ([]uint32, error) {
	if m.ignoreMerges {
		if id, ok := m.vocab[word]; ok {
			return append(ids, id), nil
		}
	}
	symbols := m.symbols(word)
	mergeAt := func(at int) (merge, bool) {
		if at < 0 || symbols[at].next == gone || symbols[at].next == len(symbols) {
			return merge{}, false
		}
		found, ok := m.merges[[2]uint32{symbols[at].id, symbols[symbols[at].next].id}]
		return found, ok
	}
	var queue candidates
	offer := func(at int) {
		if found, ok := mergeAt(at); ok {
			heap.Push(&queue, candidate{found.rank, at})
		}
	}
	for at := range symbols {
		offer(at)
	}
	for len(queue) > 0 {
		best := heap.Pop(&queue).(candidate)
		found, ok := mergeAt(best.at)
		if !ok || found.rank != best.rank {
			continue // A neighbour changed since it was offered.
		}
		left := &symbols[best.at]
		right := &symbols[left.next]
		left.id, left.next, right.next = found.id, right.next, gone
		if left.next < len(symbols) {
			symbols[left.next].previous = best.at
		}
		offer(left.previous)
		offer(best.at)
	}
	for at := 0; at < len(symbols); at = symbols[at].next {
		ids = append(ids, symbols[at].id)
	}
	return ids, nil
}

func (m *bpe) symbols(word string) []symbol {
	symbols := make([]symbol, 0, len(word))
	add := func(ids ...uint32) {
		for _, id := range ids {
			symbols = append(symbols, symbol{id, len(symbols) - 1, len(symbols) + 1})
		}
	}
	afterUnknown := false
	for _, r := range word {
		fused := afterUnknown && m.fuseUnknown
		afterUnknown = false
		if id, ok := m.vocab[string(r)]; ok {
			add(id)
		} else if ids := m.fallbackIDs(r); ids != nil {
			add(ids...)
		} else if afterUnknown = true; m.unknown != nil && !fused {
			add(*m.unknown)
		}
	}
	return symbols
}

func (m *bpe) fallbackIDs(r rune) []uint32 {
	if !m.fallback {
		return nil
	}
	return m.vocab.byteIDs(string(r))
}

type candidate struct{ rank, at int }

// candidates is a heap that gives the merge of the lowest rank first, and of equal ranks the
// leftmost.
type candidates []candidate

func (c candidates) Len() int      { return len(c) }
func (c candidates) Swap(i, j int) { c[i], c[j] = c[j], c[i] }
func (c *candidates) Push(x any)   { *c = append(*c, x.(candidate)) }

func (c candidates) Less(i, j int) bool {
	return cmp.Or(c[i].rank-c[j].rank, c[i].at-c[j].at) < 0
}

func (c *candidates) Pop() any {
	last := (*c)[len(*c)-1]
	*c = (*c)[:len(*c)-1]
	return last
}
