// Package jinja renders chat templates as transformers does, byte for byte, or returns an error.
//
// It is Jinja with transformers' settings: a sandbox in which lists and mappings cannot be changed,
// trim_blocks, lstrip_blocks, loop controls, and a tojson that escapes no HTML. Values behave as
// Python's do. Whatever it cannot do exactly is [errors.ErrUnsupported], and never a guess.
//
// The lexer cuts the source into tokens, and the parser turns them into closures. Inside the package
// a fault is a panic with a failure, which Compile and Render return as an error.
package jinja

import (
	"errors"
	"fmt"
	"strings"
)

// A Template is compiled source. It is safe for concurrent use.
type Template struct{ body *block }

// Compile parses a template.
func Compile(source string) (_ *Template, err error) {
	defer catch(&err)
	limit(len(source), maxSourceBytes, "bytes of source")
	return &Template{parse(lex(source))}, nil
}

// Render runs the template. The variables are strings, booleans, nil, or come from [FromJSON].
func (t *Template) Render(variables map[string]any) (_ string, err error) {
	defer catch(&err)
	var out strings.Builder
	outermost := &scope{budget: new(budget), names: variables, outer: &scope{names: globals}}
	t.body.run(outermost.inner(), &out)
	return out.String(), nil
}

type failure struct{ error }

func catch(err *error) {
	switch cause := recover().(type) {
	case nil:
	case failure:
		*err = cause.error
	default:
		panic(cause)
	}
}

// fault is for what Python would raise an exception for.
func fault(format string, args ...any) failure { return failure{fmt.Errorf(format, args...)} }

// unsupported is for what Python may well do, but this package cannot do alike.
func unsupported(format string, args ...any) failure {
	return fault("%s would not render as in Python: %w", fmt.Sprintf(format, args...), errors.ErrUnsupported)
}
