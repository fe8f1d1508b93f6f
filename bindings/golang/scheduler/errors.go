package scheduler

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strconv"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// ErrInvalidRequest is wrapped by the error for a request that no server could accept. Nothing was
// sent.
var ErrInvalidRequest = errors.New("scheduler: invalid request")

// A ServerError means that a call failed: the server refused it, broke, or was not reached in time.
// [status.Code] returns its Code, even if the server reported the failure inside the stream.
type ServerError struct {
	Code    codes.Code
	Message string
	// Partial holds what had arrived, if a Generate call failed after its first message.
	Partial *Result

	// original is nil unless the failure came as a status, which may hold details.
	original *status.Status
}

func (e *ServerError) Error() string { return fmt.Sprintf("scheduler: %s: %s", e.Code, e.Message) }

// GRPCStatus is what package status looks for.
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
	PromptTokens int
	// Limit is the length of the longest prompt that the server accepts.
	Limit int
}

func (e *ContextLengthError) Unwrap() error { return &e.ServerError }

// A ProtocolError means that the server's answer breaks the protocol's rules.
type ProtocolError struct {
	Message string
}

func (e *ProtocolError) Error() string { return "scheduler: " + e.Message }

// An IncompleteStreamError is the [ProtocolError] for a stream that ended with a sample unfinished.
type IncompleteStreamError struct {
	ProtocolError
	// Partial holds what had arrived.
	Partial *Result
}

func (e *IncompleteStreamError) Unwrap() error { return &e.ProtocolError }

// An UnsupportedError means that this server cannot honour an option, or lacks an RPC. It matches
// [errors.ErrUnsupported], and wraps the [ServerError] if the server answered UNIMPLEMENTED.
type UnsupportedError struct {
	// Option is the name of the RPC, or of the field in [Request] or [EmbedRequest].
	Option   string
	Protocol Protocol
	Reason   string

	cause error
}

func (e *UnsupportedError) Error() string {
	return fmt.Sprintf("scheduler: this %s server cannot honour %s: %s", e.Protocol, e.Option, e.Reason)
}

// Is makes it match [errors.ErrUnsupported].
func (e *UnsupportedError) Is(target error) bool { return target == errors.ErrUnsupported }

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
func callError(err error) error {
	if errors.As(err, new(*ServerError)) {
		return err
	}
	original := status.Convert(err)
	return classify(ServerError{Code: original.Code(), Message: original.Message(), original: original})
}

func protocolErrorf(format string, args ...any) error {
	return &ProtocolError{Message: fmt.Sprintf(format, args...)}
}
