package chat

import (
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/ardanlabs/jinja"
)

// ErrTemplateLimit matches the error for a template that takes too many steps or too much memory.
var ErrTemplateLimit = errors.New("the chat template passes a limit")

const (
	maxSourceBytes = 256 << 10
	// maxValueBytes limits the prompt, and any value that is made on the way.
	maxValueBytes = 32 << 20
	// maxTotalBytes is generous, because templates build a prompt by adding to it.
	maxTotalBytes = 1 << 30
	maxSteps      = 5_000_000
	// Jinja's own sandbox has the same limit on range.
	maxRange  = 100_000
	maxDepth  = 200
	maxIndent = 64
	// itemBytes is the size of a jinja.Value.
	itemBytes = 24
)

// The library has no hooks, so calls to a budget are written into the source.
var (
	tagParts   = regexp.MustCompile(`(?s)^(\{[{%][-+]?)\s*(.*?)\s*([-+]?[}%]\})$`)
	keyword    = regexp.MustCompile(`^\w+`)
	assignment = regexp.MustCompile(`(?s)^(set\s[\w\s.,]+=)(.*)$`)
	product    = regexp.MustCompile(literal + `|\*\s*(?:[\w.]+|\([^()'"*]*\)|` + literal + `)(?:\s*\|\s*\w+)*[(\[.]?`)
	parameter  = regexp.MustCompile(`[(,]\s*(\w+)`)
	literals   = regexp.MustCompile(literal)
)

// meter returns tag with its loop rounds, calls, values and output put on the budget.
func meter(tag string) (string, error) {
	parts := tagParts.FindStringSubmatch(tag)
	if parts == nil || parts[1][1] == '%' && keyword.FindString(parts[2]) == "raw" {
		return tag, nil
	}
	start, end := parts[1]+" ", " "+parts[3]
	body, err := meterProducts(parts[2])
	switch word := keyword.FindString(body); {
	case strings.HasPrefix(tag, "{{"):
		body = "budget_write((" + body + "))"
	case word == "for":
		body += " %}{% set budget_ = budget_step()"
	case word == "macro":
		body += " %}{% set budget_ = budget_enter([" + strings.Join(parameters(body), ", ") + "])"
	case word == "endmacro":
		body = "set budget_ = budget_leave() %}{% endmacro"
	default:
		body = assignment.ReplaceAllString(body, "$1 budget_keep(($2))")
	}
	return start + body + end, err
}

func parameters(macro string) (names []string) {
	for _, match := range parameter.FindAllStringSubmatch(literals.ReplaceAllString(macro, ""), -1) {
		names = append(names, match[1])
	}
	return names
}

// meterProducts turns * into a filter. That binds tighter, so other uses are refused.
func meterProducts(body string) (string, error) {
	code := literals.ReplaceAllString(body, "")
	if !strings.Contains(code, "*") {
		return body, nil
	}
	plain := !strings.ContainsAny(code, "/%") && !strings.Contains(code, "**")
	metered := product.ReplaceAllStringFunc(body, func(match string) string {
		if match[0] != '*' || strings.ContainsAny(match[len(match)-1:], "([.") {
			return match
		}
		return "| budget_times(" + match[1:] + ")"
	})
	if !plain || strings.Contains(literals.ReplaceAllString(metered, ""), "*") {
		return "", fmt.Errorf("the product or power in %.80q cannot be bounded: %w", body, errors.ErrUnsupported)
	}
	return metered, nil
}

// A budget is what one rendering has spent. Each rendering has its own, so it needs no lock. Once
// it is overdrawn, every further call fails.
type budget struct {
	steps, depth, written, total int
	// stepBytes is the most literal text that one step can write.
	stepBytes int
	err       error
}

func (b *budget) install(values map[string]jinja.Value) {
	none := jinja.None()
	for name, spend := range map[string]func(args []jinja.Value) jinja.Value{
		"budget_step":  func([]jinja.Value) jinja.Value { b.step(); return none },
		"budget_enter": func(args []jinja.Value) jinja.Value { b.step(); b.depth++; b.size(args[0], 0); return none },
		"budget_leave": func([]jinja.Value) jinja.Value { b.depth--; return none },
		"budget_keep":  func(args []jinja.Value) jinja.Value { b.total += b.size(args[0], 0); return args[0] },
		"budget_write": func(args []jinja.Value) jinja.Value { b.written += b.size(args[0], 0); return args[0] },
		"budget_times": func(args []jinja.Value) jinja.Value { return b.times(args[0], args[1]) },
		"range":        b.numbers,
	} {
		values[name] = jinja.NewCallable(name, func(args []jinja.Value, _ map[string]jinja.Value) (jinja.Value, error) {
			value := spend(args)
			b.limit(b.steps, maxSteps, "steps")
			b.limit(b.depth, maxDepth, "nested macro calls")
			b.limit(b.total+b.written, maxTotalBytes, "bytes in all")
			return value, b.err
		})
	}
}

func (b *budget) step() {
	b.steps++
	b.total += b.stepBytes
}

func (b *budget) limit(amount, most int, unit string) bool {
	if amount > most && b.err == nil {
		b.err = fmt.Errorf("%w: more than %d %s", ErrTemplateLimit, most, unit)
	}
	return b.err == nil
}

// size is about the length of a value's text, in which a shared part counts each time.
func (b *budget) size(value jinja.Value, depth int) (bytes int) {
	add := func(part jinja.Value) bool {
		bytes += itemBytes + b.size(part, depth+1)
		return b.limit(bytes, maxValueBytes, "bytes in a value")
	}
	switch {
	case !b.limit(depth, maxDepth, "levels in a value"):
	case value.IsString():
		bytes = len(value.AsString())
		b.limit(bytes, maxValueBytes, "bytes in a value")
	case value.IsList():
		for _, item := range value.AsList().Items {
			if !add(item) {
				break
			}
		}
	case value.IsDict():
		for _, key := range value.AsDict().Keys {
			if item, _ := value.AsDict().Get(key); !add(item) {
				break
			}
		}
	}
	return bytes
}

func (b *budget) times(left, right jinja.Value) jinja.Value {
	switch {
	case left.IsInt() && right.IsString():
		return b.times(right, left)
	case left.IsString() && right.IsInt():
		count := int(max(0, min(right.AsInt(), maxValueBytes+1)))
		if !b.limit(len(left.AsString())*count, maxValueBytes, "bytes in a value") {
			return jinja.None()
		}
		return jinja.NewString(strings.Repeat(left.AsString(), count))
	case left.IsInt() && right.IsInt():
		return jinja.NewInt(left.AsInt() * right.AsInt())
	case left.IsNumber() && right.IsNumber():
		return jinja.NewFloat(float(left) * float(right))
	}
	panic("* takes two numbers, or a string and a whole number")
}

func float(number jinja.Value) float64 {
	if number.IsInt() {
		return float64(number.AsInt())
	}
	return number.AsFloat()
}

// numbers is the template's range function. Like the library, it panics on a wrong argument, and
// render recovers.
func (b *budget) numbers(args []jinja.Value) jinja.Value {
	start, stop, step := int64(0), int64(float(args[0])), int64(1)
	if len(args) > 1 {
		start, stop = stop, int64(float(args[1]))
	}
	if len(args) > 2 {
		step = args[2].AsInt()
	}
	var items []jinja.Value
	for i := start; (step >= 0 && i < stop || step < 0 && i > stop) && b.limit(len(items)+1, maxRange, "numbers in a range"); i += step {
		items = append(items, jinja.NewInt(i))
	}
	b.steps += len(items)
	return jinja.NewList(items)
}
