package jinja

// A target is what is assigned to: a name, an attribute of a namespace, or a tuple of targets.
type target struct {
	name, attribute string
	parts           []target
}

func (p *parser) target() target {
	var parts []target
	for more := true; more; more = p.skips(",") {
		if p.skips("(") {
			parts = append(parts, p.target())
			p.expect(")")
			continue
		}
		part := target{name: p.name()}
		if _, ok := constants[part.name]; ok || part.name == "loop" && p.inLoop {
			panic(fault("%s cannot be assigned to", part.name))
		}
		if p.skips(".") {
			part.attribute = p.name()
		}
		parts = append(parts, part)
	}
	if len(parts) == 1 {
		return parts[0]
	}
	return target{parts: parts}
}

func (t target) declare(b *block) {
	for _, part := range t.parts {
		part.declare(b)
	}
	if t.attribute != "" {
		b.names[t.name] = true
	} else if t.name != "" {
		b.assigns(t.name)
	}
}

// declareParameter is for a target that has its value when the block starts.
func (t target) declareParameter(b *block) {
	if t.attribute != "" {
		panic(fault("only set can assign to %s.%s", t.name, t.attribute))
	}
	for _, part := range t.parts {
		part.declareParameter(b)
	}
	b.names[t.name] = true
}

func (t target) assign(s *scope, value any) {
	switch {
	case t.parts != nil:
		items := s.items(value)
		if len(items) != len(t.parts) {
			panic(fault("%d values cannot be unpacked into %d", len(items), len(t.parts)))
		}
		for i, part := range t.parts {
			part.assign(s, items[i])
		}
	case t.attribute != "":
		holder, ok := s.get(t.name).(*namespace)
		if !ok {
			panic(fault("%s is no namespace, so its %s cannot be set", t.name, t.attribute))
		}
		holder.set(t.attribute, value)
	default:
		s.set(t.name, value)
	}
}
