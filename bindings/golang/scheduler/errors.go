package scheduler

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// A context whose deadline has passed gets this long to notice.
const timerLag = 100 * time.Millisecond

// ErrInvalidRequest is wrapped by the error for a request that no server could accept. Nothing was
// sent. [status.Code] returns InvalidArgument for it.
var ErrInvalidRequest = error(invalidRequest{})

type invalidRequest struct{}

func (invalidRequest) Error() string { return "scheduler: invalid request" }

func (e invalidRequest) GRPCStatus() *status.Status {
	return status.New(codes.InvalidArgument, e.Error())
}

// A ServerError means that a call failed: the server refused it, broke, or was not reached in time.
// [status.Code] returns its Code, even if the server reported the failure inside the stream.
type ServerError struct {
	// Code is the gRPC status code, such as Unavailable for a server that was not reached.
	Code codes.Code
	// Message is the server's or the transport's explanation.
	Message string
	// Partial holds what had arrived, if a Generate call failed after its first message.
	Partial *Result

	// original is nil unless the failure came as a status, which may hold details.
	original *status.Status
	// cause is nil unless the call's context ended, and was given a cause for that.
	cause error
}

// Error returns the code and the message as one text.
func (e *ServerError) Error() string {
	if e.cause != nil && !strings.Contains(e.Message, e.cause.Error()) {
		return fmt.Sprintf("scheduler: %s: %s: %v", e.Code, e.Message, e.cause)
	}
	return fmt.Sprintf("scheduler: %s: %s", e.Code, e.Message)
}

// Unwrap returns the [context.Cause] of a call that its context ended, if the context was given one.
func (e *ServerError) Unwrap() error { return e.cause }

// GRPCStatus returns the error as a gRPC status, which lets [status.Code] and [status.FromError] read
// it.
func (e *ServerError) GRPCStatus() *status.Status {
	if e.original != nil {
		return e.original
	}
	return status.New(e.Code, e.Message)
}

// Is makes a cancelled call match [context.Canceled], and a late one [context.DeadlineExceeded].
func (e *ServerError) Is(target error) bool {
	return e.Code == codes.Canceled && target == context.Canceled ||
		e.Code == codes.DeadlineExceeded && target == context.DeadlineExceeded
}

// A ContextLengthError is the [ServerError] for a prompt that is too long.
type ContextLengthError struct {
	ServerError
	// PromptTokens is the length of the prompt that was refused.
	PromptTokens int
	// Limit is the length of the longest prompt that the server accepts.
	Limit int
}

// Unwrap returns the embedded [ServerError], so that [errors.As] finds that too.
func (e *ContextLengthError) Unwrap() error { return &e.ServerError }

// A ProtocolError means that the server's answer breaks the protocol's rules.
type ProtocolError struct {
	// Message says what was wrong with the answer.
	Message string
}

// Error says which rule the answer broke.
func (e *ProtocolError) Error() string { return "scheduler: " + e.Message }

// An IncompleteStreamError is the [ProtocolError] for a stream that ended with a sample unfinished.
type IncompleteStreamError struct {
	ProtocolError
	// Partial holds what had arrived.
	Partial *Result
}

// Unwrap returns the embedded [ProtocolError], so that [errors.As] finds that too.
func (e *IncompleteStreamError) Unwrap() error { return &e.ProtocolError }

// An UnsupportedError means that this server cannot honour an option, or lacks an RPC. It matches
// [errors.ErrUnsupported], and wraps the [ServerError] if the server answered UNIMPLEMENTED.
type UnsupportedError struct {
	// Option is the name of the RPC, or of the field in [Request] or [EmbedRequest].
	Option string
	// Protocol is the protocol that the server speaks.
	Protocol Protocol
	// Reason says why the server cannot honour it.
	Reason string

	cause error
}

// Error names the option or RPC, and says why the server cannot honour it.
func (e *UnsupportedError) Error() string {
	return fmt.Sprintf("scheduler: this %s server cannot honour %s: %s", e.Protocol, e.Option, e.Reason)
}

// Is makes it match [errors.ErrUnsupported].
func (e *UnsupportedError) Is(target error) bool { return target == errors.ErrUnsupported }

// Unwrap returns the [ServerError] if the server itself refused, and otherwise nil.
func (e *UnsupportedError) Unwrap() error { return e.cause }

// Only its text tells a long prompt from other refusals. The first wording is sglang-ref-server's,
// the next three are SGLang's, and the last two vLLM's. All but the first two name a limit that is
// itself too long.
var tooLong = []*regexp.Regexp{
	regexp.MustCompile(`the prompt has (?P<length>\d+) tokens, but the limit is (?P<limit>\d+)`),
	regexp.MustCompile(`length \((?P<length>\d+) tokens\) exceeds .{0,30} \((?P<limit>\d+) tokens\)\. This model's`),
	regexp.MustCompile(`Input length \((?P<length>\d+) tokens\) exceeds the maximum allowed length \((?P<limit>\d+) tokens\)`),
	regexp.MustCompile(`The input \((?P<length>\d+) tokens\) is longer than the model's context length \((?P<limit>\d+) tokens\)`),
	regexp.MustCompile(`prompt \(length (?P<length>\d+)\).* than the maximum model length of (?P<limit>\d+)`),
	regexp.MustCompile(`maximum context length is (?P<limit>\d+) tokens.* (?P<length>\d+) input tokens`),
}

// classify returns failure as the most specific error that fits it.
func classify(failure ServerError) error {
	for i, wording := range tooLong {
		match := wording.FindStringSubmatch(failure.Message)
		if match == nil {
			continue
		}
		promptTokens, promptErr := strconv.Atoi(match[wording.SubexpIndex("length")])
		limit, limitErr := strconv.Atoi(match[wording.SubexpIndex("limit")])
		if promptErr == nil && limitErr == nil {
			if i > 1 {
				limit--
			}
			return &ContextLengthError{ServerError: failure, PromptTokens: promptTokens, Limit: limit}
		}
	}
	return &failure
}

// callError converts an error from gRPC, unless that has been done.
func callError(ctx context.Context, err error) error {
	if errors.As(err, new(*ServerError)) {
		return err
	}
	original := status.Convert(err)
	return classify(ServerError{Code: original.Code(), Message: original.Message(), original: original, cause: causeOf(ctx, original.Code())})
}

// causeOf returns the cause that ctx was given, if its end explains a failure with this code.
func causeOf(ctx context.Context, code codes.Code) error {
	if code != codes.Canceled && code != codes.DeadlineExceeded {
		return nil
	}
	// The server can report the deadline just before the context's own timer fires.
	if deadline, ok := ctx.Deadline(); ok && !time.Now().Before(deadline) {
		select {
		case <-ctx.Done():
		case <-time.After(timerLag):
		}
	}
	if cause := context.Cause(ctx); cause != ctx.Err() {
		return cause
	}
	return nil
}

func protocolErrorf(format string, args ...any) error {
	return &ProtocolError{Message: fmt.Sprintf(format, args...)}
}
