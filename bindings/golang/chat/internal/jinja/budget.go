package jinja

import (
	"errors"
	"strings"
)

// ErrLimit matches the error for a template that takes too many steps or too much memory.
var ErrLimit = errors.New("the chat template passes a limit")

const (
	maxSourceBytes = 256 << 10
	// maxValueBytes limits the prompt, and any value that is made on the way.
	maxValueBytes = 32 << 20
	// maxTotalBytes is generous, because templates build a prompt by adding to it.
	maxTotalBytes = 1 << 30
	maxSteps      = 5_000_000
	// Jinja's own sandbox has the same limit on range.
	maxRange = 100_000
	// maxDepth and maxTagTokens keep the stack from overflowing, which no program survives.
	maxDepth     = 200
	maxTagTokens = 4096
	maxIndent    = 64
	// itemBytes is about what an item of a list costs.
	itemBytes = 24
	// Reading stepBytes of a value counts as one step.
	stepBytes = 1024
)

func limit(amount, most int, unit string) {
	if amount > most {
		panic(fault("%w: more than %d %s", ErrLimit, most, unit))
	}
}

// allow checks the size of a value, where possible before it is made.
func allow(bytes int) { limit(bytes, maxValueBytes, "bytes in a value") }

// A budget is what one rendering has spent. Each rendering has its own, so it needs no lock.
type budget struct {
	steps, calls int
	// reads counts the guarded iterators that are running.
	reads int
	// made and scanned count bytes.
	made, scanned int
}

func (b *budget) step(count int) {
	b.steps += count + b.scanned/stepBytes
	b.scanned %= stepBytes
	limit(b.steps, maxSteps, "steps")
}

// scan charges for work that grows with a value's size, even though it makes nothing.
func (b *budget) scan(bytes int) {
	b.scanned += bytes
	b.step(0)
}

// read charges for going through all of a value, to hash it or to write it, and returns it.
func (b *budget) read(value any) any {
	b.scan(extentOf(value).bytes)
	return value
}

func (b *budget) spend(bytes int) {
	b.made += bytes
	limit(b.made, maxTotalBytes, "bytes in all")
}

// keep charges for a value that was just made, and returns it.
func (b *budget) keep(value any) any {
	whole := extentOf(value)
	allow(whole.bytes)
	limit(whole.levels, maxDepth, "levels in a value")
	switch value := value.(type) {
	case *sequence:
		b.spend(itemBytes * len(value.items))
	case *dict:
		b.spend(itemBytes * len(value.keys))
	default:
		b.spend(whole.bytes)
	}
	return value
}

func (b *budget) write(out *strings.Builder, text string) {
	limit(out.Len()+len(text), maxValueBytes, "bytes in the prompt")
	b.spend(len(text))
	out.WriteString(text)
}

// An extent is about the length of a value's text, in which a shared part counts each time, and how
// deep the value nests.
type extent struct{ bytes, levels int }

func extentOf(value any) extent {
	switch value := value.(type) {
	case *sequence:
		return value.extent
	case *dict:
		return value.extent
	case *generator:
		return extent{levels: value.levels}
	}
	text, _ := asText(value)
	return extent{bytes: len(text)}
}

func (e *extent) add(item any) {
	part := extentOf(item)
	e.bytes += itemBytes + part.bytes
	e.levels = max(e.levels, part.levels+1)
}
