package jinja

import (
	"strings"
	"unicode"
)

func (b *budget) test(name string, subject any, a arguments) bool {
	if tests[name] == nil {
		panic(unsupported("the test %s", name))
	}
	result := tests[name](b, subject, &a)
	a.finish()
	return result
}

type test = func(b *budget, subject any, a *arguments) bool

// tests are what may follow the word "is".
var tests = map[string]test{
	"defined":   check(func(v any) bool { return !is[undefined](v) }),
	"undefined": check(is[undefined]),
	"none":      check(func(v any) bool { return v == nil }),
	"true":      check(func(v any) bool { return v == true }),
	"false":     check(func(v any) bool { return v == false }),
	"boolean":   check(is[bool]),
	"integer":   check(is[int64]),
	"float":     check(is[float64]),
	"number":    check(isNumber),
	"string":    check(func(v any) bool { return is[string](v) || is[markup](v) }),
	"escaped":   check(is[markup]),
	"mapping":   check(is[*dict]),
	"sequence":  check(isSubscriptable),
	"iterable": check(func(v any) bool {
		return isSubscriptable(v) || is[*sequence](v) || is[*generator](v) || is[*loop](v)
	}),
	"callable":    check(func(v any) bool { return is[function](v) || is[undefined](v) || is[*loop](v) }),
	"odd":         check(func(v any) bool { return truth(arithmetic("%", v, int64(2))) }),
	"even":        check(func(v any) bool { return !truth(arithmetic("%", v, int64(2))) }),
	"divisibleby": func(_ *budget, v any, a *arguments) bool { return !truth(arithmetic("%", v, a.required("num"))) },
	"lower":       allOfCase(isLower, isUpper),
	"upper":       allOfCase(isUpper, isLower),
	"sameas":      sameAs,
	"in":          comparing("in"),

	"==": comparing("=="), "eq": comparing("=="), "equalto": comparing("=="),
	"!=": comparing("!="), "ne": comparing("!="),
	"<": comparing("<"), "lt": comparing("<"), "lessthan": comparing("<"),
	">": comparing(">"), "gt": comparing(">"), "greaterthan": comparing(">"),
	"<=": comparing("<="), "le": comparing("<="),
	">=": comparing(">="), "ge": comparing(">="),
}

func check(holds func(any) bool) test {
	return func(_ *budget, subject any, _ *arguments) bool { return holds(subject) }
}

func comparing(operator string) test {
	return func(b *budget, subject any, a *arguments) bool { return b.compare(operator, subject, a.required("")) }
}

func isSubscriptable(value any) bool {
	switch value := value.(type) {
	case undefined, string, markup, *dict:
		return true
	case *sequence:
		return !value.isView()
	}
	return false
}

func isLower(r rune) bool { return unicode.In(r, unicode.Ll, unicode.Other_Lowercase) }
func isUpper(r rune) bool { return unicode.In(r, unicode.Lu, unicode.Other_Uppercase) }

func allOfCase(wanted, other func(rune) bool) test {
	return func(b *budget, subject any, _ *arguments) bool {
		s := str(subject)
		b.scan(len(s))
		return strings.ContainsFunc(s, wanted) && !strings.ContainsFunc(s, other) && !strings.ContainsFunc(s, unicode.IsTitle)
	}
}

// sameAs answers only where the result does not depend on how Python shares objects.
func sameAs(_ *budget, subject any, a *arguments) bool {
	other := a.required("other")
	if typeName(subject) != typeName(other) {
		return false
	}
	if subject != nil && !is[bool](subject) {
		panic(unsupported("sameas between two values of type %s", typeName(subject)))
	}
	return subject == other
}
