package scheduler

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// This file holds the conversions that several codecs need. It knows no protocol's messages.

// A wireRow is any message that lists tokens and their logprobs at one position.
type wireRow interface {
	GetTokenIds() []uint32
	GetValues() []float32
}

// zipTokenLogprobs makes one record for each output token out of parallel lists. Either list of
// rows may be empty.
func zipTokenLogprobs[R wireRow](ids []uint32, values []float32, top, requested []R) ([]TokenLogprob, error) {
	if len(values) != len(ids) || len(top) > 0 && len(top) != len(ids) || len(requested) > 0 && len(requested) < len(ids) {
		return nil, protocolErrorf("output logprobs hold %d ids, %d values, %d top rows and %d requested rows",
			len(ids), len(values), len(top), len(requested))
	}
	if len(ids) == 0 {
		return nil, nil
	}
	// SGLang's last message has every requested row, even where the rest covers only the last step.
	requested = last(requested, len(ids))
	records := make([]TokenLogprob, len(ids))
	for i, id := range ids {
		topRow, topErr := decodeRow(top, i)
		requestedRow, requestedErr := decodeRow(requested, i)
		if err := cmp.Or(topErr, requestedErr); err != nil {
			return nil, err
		}
		records[i] = TokenLogprob{TokenID: id, Logprob: float64(values[i]), Top: bestFirst(topRow), Requested: requestedRow}
	}
	return records, nil
}

// zipPromptLogprobs is zipTokenLogprobs for the prompt, where valueOf returns nil for a token that
// has no logprob.
func zipPromptLogprobs[V any, R wireRow](ids []uint32, values []V, valueOf func(V) *float32, top []R) ([]PromptLogprob, error) {
	if len(values) != len(ids) || len(top) > 0 && len(top) != len(ids) {
		return nil, protocolErrorf("prompt logprobs hold %d ids, %d values and %d top rows", len(ids), len(values), len(top))
	}
	if len(ids) == 0 {
		return nil, nil
	}
	records := make([]PromptLogprob, len(ids))
	for i, id := range ids {
		row, err := decodeRow(top, i)
		if err != nil {
			return nil, err
		}
		records[i] = PromptLogprob{TokenID: id, Top: bestFirst(row)}
		if value := valueOf(values[i]); value != nil {
			records[i].Logprob = Ptr(float64(*value))
		}
	}
	return records, nil
}

// decodeRow returns nil if there are no rows, or if row i is empty.
func decodeRow[R wireRow](rows []R, i int) ([]Candidate, error) {
	if len(rows) == 0 {
		return nil, nil
	}
	ids, values := rows[i].GetTokenIds(), rows[i].GetValues()
	if len(values) != len(ids) {
		return nil, protocolErrorf("a row of logprobs holds %d ids and %d values", len(ids), len(values))
	}
	if len(ids) == 0 {
		return nil, nil
	}
	row := make([]Candidate, len(ids))
	for j, id := range ids {
		row[j] = Candidate{TokenID: id, Logprob: float64(values[j])}
	}
	return row, nil
}

func bestFirst(row []Candidate) []Candidate {
	slices.SortStableFunc(row, func(a, b Candidate) int { return cmp.Compare(b.Logprob, a.Logprob) })
	return row
}

// last returns at most count items from the end.
func last[T any](items []T, count int) []T { return items[max(0, len(items)-count):] }

// mapped returns nil if there are no items.
func mapped[From, To any](items []From, convert func(From) To) []To {
	if len(items) == 0 {
		return nil
	}
	results := make([]To, len(items))
	for i, item := range items {
		results[i] = convert(item)
	}
	return results
}

// converted gives token ids another width.
func converted[To, From int64 | uint32](ids []From) []To {
	return mapped(ids, func(id From) To { return To(id) })
}

func (i Image) asURL() string {
	if i.URL != "" {
		return i.URL
	}
	return "data:;base64," + base64.StdEncoding.EncodeToString(i.Data)
}

// parseModelJSON reads a field of the model's information that holds JSON text, or nothing.
func parseModelJSON(text string, into any) error {
	if err := json.Unmarshal([]byte(cmp.Or(text, "null")), into); err != nil {
		return protocolErrorf("GetModelInfo holds invalid JSON: %v", err)
	}
	return nil
}

// fieldsByName returns a message's fields as JSON would hold them, or nil for an absent message. The
// message has no maps.
func fieldsByName(source proto.Message) map[string]any {
	message := source.ProtoReflect()
	if !message.IsValid() {
		return nil
	}
	values, fields := map[string]any{}, message.Descriptor().Fields()
	for i := range fields.Len() {
		values[string(fields.Get(i).Name())] = plainValue(message.Get(fields.Get(i)))
	}
	return values
}

func plainValue(wrapped protoreflect.Value) any {
	switch value := wrapped.Interface().(type) {
	case int32:
		return float64(value)
	case uint32, uint64:
		return float64(wrapped.Uint())
	case protoreflect.Message:
		return fieldsByName(value.Interface())
	case protoreflect.List:
		items := make([]any, value.Len())
		for i := range items {
			items[i] = plainValue(value.Get(i))
		}
		return items
	default:
		return value
	}
}

// unixTime returns the zero time for 0, which is what a server sends if it does not know.
func unixTime(seconds float64) time.Time {
	if seconds == 0 {
		return time.Time{}
	}
	return time.UnixMicro(int64(seconds * 1e6))
}

func duration(seconds float64) time.Duration { return time.Duration(seconds * float64(time.Second)) }
