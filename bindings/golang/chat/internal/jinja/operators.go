package jinja

import (
	"cmp"
	"math"
	"math/big"
	"slices"
	"strings"
)

// operate applies +, -, *, /, //, % or **.
func operate(operator string, left, right any) any {
	if operator == "*" && isInteger(left) {
		left, right = right, left
	}
	switch first := left.(type) {
	case string, markup:
		return operateOnText(operator, left, right)
	case *sequence:
		second, ok := right.(*sequence)
		if operator == "+" && first.isListOrTuple() && ok && second.kind == first.kind {
			return newSequence(first.kind, slices.Concat(first.items, second.items))
		}
		if operator == "*" && first.isListOrTuple() {
			return newSequence(first.kind, slices.Repeat(first.items, repeats(first.bytes, right)))
		}
	}
	return arithmetic(operator, left, right)
}

func operateOnText(operator string, left, right any) any {
	plain, isPlain := left.(string)
	_, addsText := asText(right)
	switch {
	case operator == "+" && isPlain && is[string](right):
		return plain + text(right)
	case operator == "+" && addsText:
		return escape(left) + escape(right)
	case operator == "*" && isPlain:
		return strings.Repeat(plain, repeats(len(plain), right))
	case operator == "%" && isPlain:
		return percentFormat(plain, right)
	}
	return arithmetic(operator, left, right)
}

// repeats checks how often a value of that many bytes is to be repeated.
func repeats(bytes int, count any) int {
	times := int(max(0, min(integer(count), maxValueBytes+1)))
	allow(bytes * times)
	return times
}

func arithmetic(operator string, left, right any) any {
	if !isNumber(left) || !isNumber(right) {
		if is[undefined](right) {
			left = right
		}
		panic(wrongType(left, "take "+operator+" with "+typeName(right)))
	}
	if float(right) == 0 && (operator == "/" || operator == "//" || operator == "%") {
		panic(fault("division by zero"))
	}
	if isInteger(left) && isInteger(right) && operator != "/" {
		return integerArithmetic(operator, integer(left), integer(right))
	}
	var result float64
	switch x, y := exactFloat(left), exactFloat(right); operator {
	case "+":
		result = x + y
	case "-":
		result = x - y
	case "*":
		result = x * y
	case "/":
		result = x / y
	default:
		panic(unsupported("%s with a float", operator))
	}
	if math.IsInf(result, 0) {
		panic(unsupported("an infinite number"))
	}
	return result
}

func exactFloat(number any) float64 {
	if isInteger(number) && math.Abs(float(number)) >= 1<<53 {
		panic(unsupported("so large an integer among floats"))
	}
	return float(number)
}

func integerArithmetic(operator string, left, right int64) int64 {
	x, y := big.NewInt(left), big.NewInt(right)
	switch operator {
	case "+":
		x.Add(x, y)
	case "-":
		x.Sub(x, y)
	case "*":
		x.Mul(x, y)
	case "**":
		if left < 0 || right < 0 || right > 64 {
			panic(unsupported("(%d) ** %d", left, right))
		}
		x.Exp(x, y, nil)
	default: // Python rounds down, where Go rounds towards zero.
		_, remainder := x.QuoRem(x, y, new(big.Int))
		if remainder.Sign() == -y.Sign() {
			x.Sub(x, big.NewInt(1))
			remainder.Add(remainder, y)
		}
		if operator == "%" {
			x = remainder
		}
	}
	if !x.IsInt64() {
		panic(unsupported("an integer of more than 64 bits"))
	}
	return x.Int64()
}

func (b *budget) compare(operator string, left, right any) bool {
	switch operator {
	case "==", "!=":
		return b.equal(left, right) == (operator == "==")
	case "in", "not in":
		return b.contains(right, left) == (operator == "in")
	}
	return strings.Contains(operator, []string{"<", "=", ">"}[1+b.order(left, right)])
}

func (b *budget) equal(left, right any) bool {
	b.scan(itemBytes)
	switch first := left.(type) {
	case bool, int64, float64:
		return isNumber(right) && b.order(left, right) == 0
	case string, markup:
		_, isText := asText(right)
		return isText && b.order(left, right) == 0
	case undefined:
		return is[undefined](right)
	case *sequence:
		second, ok := right.(*sequence)
		if ok && first.isView() && second.isView() {
			panic(unsupported("comparing two views of a dict"))
		}
		return ok && first.kind == second.kind && slices.EqualFunc(first.items, second.items, b.equal)
	case *dict:
		second, ok := right.(*dict)
		return ok && len(first.keys) == len(second.keys) && !slices.ContainsFunc(first.keys, func(key any) bool {
			other, found := second.values[key]
			return !found || !b.equal(first.values[key], other)
		})
	case function:
		if is[function](right) {
			panic(unsupported("comparing two functions"))
		}
		return false
	}
	return left == right
}

// order returns -1, 0 or 1.
func (b *budget) order(left, right any) int {
	if isInteger(left) && isInteger(right) {
		return cmp.Compare(integer(left), integer(right))
	}
	if isNumber(left) && isNumber(right) {
		return cmp.Compare(exactFloat(left), exactFloat(right))
	}
	if first, ok := asText(left); ok {
		b.scan(min(len(first), len(text(right))))
		return strings.Compare(first, text(right))
	}
	first, isSequence := left.(*sequence)
	if !isSequence || !first.isListOrTuple() || typeName(right) != first.kind {
		panic(wrongType(left, "be ordered against "+typeName(right)))
	}
	others := right.(*sequence).items
	for i, item := range first.items[:min(len(first.items), len(others))] {
		if !b.equal(item, others[i]) {
			return b.order(item, others[i])
		}
	}
	return cmp.Compare(len(first.items), len(others))
}

func (b *budget) contains(container, wanted any) (found bool) {
	if whole, ok := asText(container); ok {
		b.scan(len(whole))
		return strings.Contains(whole, text(wanted))
	}
	if d, ok := container.(*dict); ok {
		_, found = d.get(b.read(wanted))
		return found
	}
	if typeName(container) == "dict_keys" {
		wanted = hashed(wanted)
	}
	_, found = b.iterate(container).where(func(item any) bool { return b.equal(item, wanted) })()
	return found
}
