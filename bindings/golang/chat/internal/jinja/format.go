package jinja

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// fill replaces each match of field in form by what write makes of its groups.
func fill(form string, field *regexp.Regexp, write func(groups []string) string) string {
	written := 0
	return field.ReplaceAllStringFunc(form, func(match string) string {
		piece := write(field.FindStringSubmatch(match))
		written += len(piece)
		allow(written)
		return piece
	})
}

var percentField = regexp.MustCompile(`(?s)%(0?\d{0,2})(\.\d{1,2})?(.?)`)

// percentFormat is form % values.
func percentFormat(form string, values any) string {
	a := arguments{positional: []any{values}}
	if typeName(values) == "tuple" {
		a.positional = values.(*sequence).items
	}
	filled := fill(form, percentField, func(groups []string) string {
		switch field, precision, verb := groups[0], groups[2], groups[3]; {
		case field == "%%":
			return "%"
		case field == "%s":
			return str(a.required("for %s"))
		case field == "%r":
			return repr(a.required("for %r"))
		case verb == "d" && precision == "":
			number := a.required("for %d")
			if is[float64](number) {
				number = truncate(float(number))
			}
			return fmt.Sprintf(field, integer(number))
		case verb == "f":
			return fmt.Sprintf(field, float(a.required("for %f")))
		}
		panic(unsupported("the format %s", groups[0]))
	})
	a.finish()
	return filled
}

var braceField = regexp.MustCompile(`\{\{|\}\}|\{(\w*)\}|[{}]`)

// braceFormat is form.format(...), for fields without a conversion or a format.
func braceFormat(form string, a arguments) string {
	next, anyNumbered := 0, false
	return fill(form, braceField, func(groups []string) string {
		field, name := groups[0], groups[1]
		at, err := strconv.Atoi(name)
		anyNumbered = anyNumbered || err == nil
		switch {
		case field == "{{" || field == "}}":
			return field[:1]
		case len(field) == 1:
			panic(unsupported("the format %.40q", form))
		case name == "":
			at, next = next, next+1
		case err != nil:
			named := arguments{named: a.named}
			return str(named.required(name))
		}
		if at >= len(a.positional) || anyNumbered && next > 0 {
			panic(fault("the format %.40q does not fit its arguments", form))
		}
		return str(a.positional[at])
	})
}

var (
	timeField   = regexp.MustCompile(`(?s)%-?.?`)
	timeLayouts = map[string]string{
		"%Y": "2006", "%y": "06", "%m": "01", "%-m": "1", "%B": "January", "%b": "Jan", "%d": "02", "%-d": "2",
		"%e": "_2", "%j": "002", "%A": "Monday", "%a": "Mon", "%H": "15", "%I": "03", "%-I": "3", "%p": "PM",
		"%M": "04", "%S": "05", "%F": "2006-01-02", "%T": "15:04:05", "%R": "15:04", "%D": "01/02/06", "%%": "%",
		"%z": "", "%Z": "", // Python's now() has no time zone.
	}
)

func strftime(form string, moment time.Time) string {
	if strings.Contains(form, "\x00") {
		panic(unsupported("a time format with a NUL"))
	}
	return fill(form, timeField, func(groups []string) string {
		layout, ok := timeLayouts[groups[0]]
		if !ok {
			panic(unsupported("the time format %s", groups[0]))
		}
		return moment.Format(layout)
	})
}
