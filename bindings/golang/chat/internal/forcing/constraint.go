package forcing

import "strings"

// Thinking is what is known of the thinking that may come before the calls.
type Thinking struct {
	// Markers has the opener, the closer and any header of each block that this model may write.
	Markers [][3]string
	// Opened is the prompt's end, if that has opened a block.
	Opened string
	// IsInvited means that the caller has named a parser for reasoning, and so expects some.
	IsInvited bool
	// IsDelayed means that the caller has asked the server to start the constraint after the block.
	IsDelayed bool
	// MayBeDelayed means that the server may do that unasked.
	MayBeDelayed bool
}

// StructuralTag returns the tag, and whether the server must delay it until the thinking has ended.
// Without a tag, [Calls.ListSchema] is all that is needed or possible.
func (c Calls) StructuralTag(spelling Spelling, thinking Thinking) (tag string, isDelayed bool) {
	before := thinking.thought()
	isDelayed = before != nil && before.closer == ""
	calls, err := spelling.calls(c)
	if err != nil && (before == nil || isDelayed) {
		return "", isDelayed
	} else if err != nil {
		calls = jsonSchema(c.list())
	}
	return afterThought(before, calls), isDelayed
}

func (t Thinking) thought() *thought {
	switch {
	case t.IsDelayed:
		return &thought{}
	case t.Opened != "":
		for _, kind := range t.Markers {
			if strings.Contains(t.Opened, strings.TrimSpace(kind[0])) {
				// A server that delays the constraint has seen the closer already, and must not wait for it.
				return &thought{closer: kind[1], header: kind[2], isOptional: t.MayBeDelayed}
			}
		}
		return &thought{}
	case t.IsInvited && len(t.Markers) > 0:
		return &thought{opener: t.Markers[0][0], closer: t.Markers[0][1], header: t.Markers[0][2], isOptional: true}
	}
	return nil
}
