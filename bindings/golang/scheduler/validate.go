package scheduler

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protopath"
	"google.golang.org/protobuf/reflect/protorange"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// validate checks the ranges that SGLang defines, because its gRPC servers do not.
func (r *generation) validate() error {
	if len(r.InputIDs) == 0 && r.Text == "" {
		return invalidf("InputIDs is empty, but a prompt needs a token")
	}
	if r.Text != "" && (len(r.InputIDs) > 0 || !utf8.ValidString(r.Text)) {
		return invalidf("Text is set beside InputIDs, or is not UTF-8")
	}
	for i, stop := range r.Stop {
		if stop == "" || !utf8.ValidString(stop) {
			return invalidf("Stop[%d] is empty or not UTF-8", i)
		}
	}
	for id, bias := range r.LogitBias {
		if math.IsNaN(bias) || bias > math.MaxFloat32 {
			return invalidf("LogitBias[%d] must be finite or -Inf, got %v", id, bias)
		}
	}
	longest := r.maxNewTokens()
	if longest == UntilContextFull {
		longest = math.MaxInt32
	}
	lastPosition := len(r.InputIDs) - 1
	if !r.knowsPromptIDs() {
		lastPosition = math.MaxInt32 // Only the server knows how long the prompt becomes.
	}
	return cmp.Or(
		inRange("N", r.N, 0, maxSamples),
		inRange("MaxNewTokens", longest, 0, math.MaxInt32),
		inRange("MinNewTokens", r.MinNewTokens, 0, longest),
		inRange("Temperature", r.temperature(), 0, math.MaxFloat32),
		inRange("TopP", r.TopP, 0, 1),
		notTiny("TopP", r.TopP),
		inRange("TopK", r.TopK, -1, math.MaxInt32),
		inRange("MinP", r.MinP, 0, 1),
		inRange("FrequencyPenalty", r.FrequencyPenalty, -2, 2),
		inRange("PresencePenalty", r.PresencePenalty, -2, 2),
		inRange("RepetitionPenalty", r.RepetitionPenalty, 0, 2),
		notTiny("RepetitionPenalty", r.RepetitionPenalty),
		inRange("Seed", valueOr(r.Seed, 0), 0, math.MaxInt32),
		inRange("TopLogprobs", r.TopLogprobs, 0, math.MaxInt32),
		inRange("StreamInterval", r.StreamInterval, 0, math.MaxInt32),
		inRange("PromptLogprobsFrom", r.PromptLogprobsFrom, 0, lastPosition),
		inRange("RoutedExpertsFrom", r.RoutedExpertsFrom, -1, math.MaxInt32),
		inRange("Priority", r.Priority, math.MinInt32, math.MaxInt32),
		r.validateConstraint(),
		r.validateEmbeds(),
		r.validateExtra(),
		validateImages(r.Images),
	)
}

func inRange[T int | float64](field string, value, low, high T) error {
	// The test is phrased so that NaN fails it too.
	if low <= value && value <= high {
		return nil
	}
	return invalidf("%s must be from %v to %v, got %v", field, low, high, value)
}

// notTiny refuses a value that float32 would turn into 0, which servers take for unset.
func notTiny(field string, value float64) error {
	if value != 0 && float32(value) == 0 {
		return invalidf("%s is too small to be sent, got %v", field, value)
	}
	return nil
}

func (r *Request) validateConstraint() error {
	var given []string
	for name, text := range map[string]string{
		"Regex": r.Regex, "JSONSchema": r.JSONSchema, "EBNF": r.EBNF, "StructuralTag": r.StructuralTag,
	} {
		if text != "" {
			given = append(given, name)
		}
	}
	if len(given) > 1 {
		slices.Sort(given)
		return invalidf("%s cannot be combined", strings.Join(given, " and "))
	}
	return nil
}

func (r *Request) validateEmbeds() error {
	isFlattened := len(r.InputEmbeds) == 1 && len(r.InputIDs) > 0 && len(r.InputEmbeds[0])%len(r.InputIDs) == 0
	if len(r.InputEmbeds) > 0 && len(r.InputEmbeds) != len(r.InputIDs) && !isFlattened {
		return invalidf("InputEmbeds has %d vectors for %d tokens", len(r.InputEmbeds), len(r.InputIDs))
	}
	for i, vector := range r.InputEmbeds {
		if len(vector) == 0 || len(vector) != len(r.InputEmbeds[0]) {
			return invalidf("InputEmbeds[%d] is empty or not as long as the first vector", i)
		}
	}
	return nil
}

// validateExtra keeps out the fields on which reading the reply depends.
func (r *Request) validateExtra() (err error) {
	r.Extra.ProtoReflect().Range(func(field protoreflect.FieldDescriptor, _ protoreflect.Value) bool {
		switch field.Name() {
		case "mm_inputs", "disaggregated_params", "data_parallel_rank", "log_metrics", "timestamp":
		default:
			err = invalidf("Extra sets %s, which Request's own fields decide", field.Name())
		}
		return err == nil
	})
	return err
}

func validateImages(images []Image) error {
	for i, image := range images {
		if (len(image.Data) == 0) == (image.URL == "") {
			return invalidf("Images[%d] must have either Data or URL", i)
		}
	}
	return nil
}

// validateText names a string of an encoded request that is not UTF-8, which protobuf cannot carry.
func validateText(request any) error {
	message, ok := request.(proto.Message)
	if !ok {
		return nil
	}
	return protorange.Range(message.ProtoReflect(), func(at protopath.Values) error {
		if text, ok := at.Index(-1).Value.Interface().(string); ok && !utf8.ValidString(text) {
			return invalidf("%s is not UTF-8", strings.TrimPrefix(at.Path[1:].String(), "."))
		}
		return nil
	})
}

func invalidf(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalidRequest, fmt.Sprintf(format, args...))
}
