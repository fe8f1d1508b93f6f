package jinja

import "strings"

// A block is code with variables of its own: the template, or the body of a loop, a macro or the
// like. The branches of an if are not blocks. It does not change once the template is compiled.
type block struct {
	body   statement
	outer  *block
	tokens int
	// names are those that the block's own code mentions.
	names map[string]bool
	// fresh are the names whose first mention is an assignment outside any if. Unless an outer block
	// mentions one too, Jinja hides the caller's variable of that name from the block's start.
	fresh []string
	// branches counts the ifs that the parser has open.
	branches int
	// unknown are the filters and tests that do not exist, and that no condition guards.
	unknown []string
}

func (b *block) assigns(name string) {
	if !b.names[name] && b.branches == 0 {
		b.fresh = append(b.fresh, name)
	}
	b.names[name] = true
}

func (b *block) mentions(name string) bool {
	return b != nil && (b.names[name] || b.outer.mentions(name))
}

// finish needs the outer blocks to be parsed to their ends.
func (b *block) finish() {
	if len(b.unknown) > 0 {
		panic(unsupported("%s", b.unknown[0]))
	}
	var hidden []string
	for _, name := range b.fresh {
		if !b.outer.mentions(name) {
			hidden = append(hidden, name)
		}
	}
	b.fresh = hidden
}

// charge is for a block that runs again and again, whose cost grows with its length.
func (b *block) charge(spent *budget) { spent.scan(itemBytes * b.tokens) }

// run takes a new scope, which may hold parameters.
func (b *block) run(s *scope, out *strings.Builder) jump {
	for _, name := range b.fresh {
		s.set(name, undefinedName(name))
	}
	ended := b.body(s, out)
	s.ended = true
	return ended
}

// A scope holds the variables of one run of a block. Each round of a loop has a new one.
type scope struct {
	*budget
	names map[string]any
	outer *scope
	ended bool
}

func (s *scope) inner() *scope { return &scope{budget: s.budget, outer: s} }

func (s *scope) set(name string, value any) {
	if s.names == nil {
		s.names = map[string]any{}
	}
	s.names[name] = value
}

func (s *scope) get(name string) any {
	for ; s != nil; s = s.outer {
		if value, ok := s.names[name]; ok {
			return value
		}
	}
	return undefinedName(name)
}
