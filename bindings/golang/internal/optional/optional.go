// Package optional fills the optional fields of protobuf messages.
package optional

// UnlessZero returns a pointer to value, or nil if value is zero, so that the field stays unset.
func UnlessZero[T comparable](value T) *T {
	var zero T
	if value == zero {
		return nil
	}
	return &value
}
