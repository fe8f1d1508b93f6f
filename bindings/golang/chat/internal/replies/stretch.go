package replies

// A stretch passes on the text between two delimiters as it comes. It holds back whitespace that a
// delimiter may yet make superfluous. It belongs to its [Parser].
type stretch struct {
	role              role
	isBlank           bool
	strips, dropsLead bool
	// join goes before the first thing that is shown.
	join string
	held []byte
}

// newStretch takes nil for what lies outside all fields. joins says that an earlier stretch of the
// same role has shown something.
func newStretch(f *field, followsField, joins bool) stretch {
	if f == nil {
		return stretch{role: markupRole, isBlank: true, strips: true, dropsLead: true}
	}
	s := stretch{role: f.role, isBlank: true, strips: f.content.strips || f.role == reasoningRole}
	if s.dropsLead = followsField || s.strips; joins {
		s.join = f.join
	}
	return s
}

// write returns what may be shown now.
func (s *stretch) write(text string) string {
	if !s.isBlank && !s.strips {
		return text
	}
	shown := trimRight(text)
	if shown == "" {
		s.held = append(s.held, text...)
		return ""
	}
	if !s.strips {
		shown = text
	}
	tail := text[len(shown):]
	shown = string(s.held) + shown
	if s.held = append(s.held[:0], tail...); !s.isBlank {
		return shown
	}
	if s.isBlank = false; s.dropsLead {
		shown = trimLeft(shown)
	}
	return s.join + shown
}

// skip takes text that the prompt has already shown.
func (s *stretch) skip(text string) {
	s.write(text)
	s.held = nil
}

// rest returns what is still to be shown when the reply ends.
func (s *stretch) rest() string {
	if s.dropsLead {
		return ""
	}
	return string(s.held)
}
