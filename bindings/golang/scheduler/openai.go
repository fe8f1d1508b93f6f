package scheduler

import (
	"context"
	"errors"
	"net/http"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// nginx logs this status for a caller that left before the answer.
const statusCallerLeft = 499

// An OpenAIUsage is a [Usage] that encoding/json writes as the "usage" of OpenAI's API.
type OpenAIUsage struct {
	// PromptTokens counts the prompt once, however many samples share it.
	PromptTokens int `json:"prompt_tokens"`
	// CompletionTokens counts the tokens of all samples.
	CompletionTokens int `json:"completion_tokens"`
	// TotalTokens is the sum of those two.
	TotalTokens int `json:"total_tokens"`
	// PromptTokensDetails says how much of the prompt was not computed again.
	PromptTokensDetails struct {
		// CachedTokens counts the prompt's tokens that came from the prefix cache.
		CachedTokens int `json:"cached_tokens"`
	} `json:"prompt_tokens_details"`
}

// OpenAI returns the counts in OpenAI's shape.
func (u Usage) OpenAI() OpenAIUsage {
	usage := OpenAIUsage{PromptTokens: u.PromptTokens, CompletionTokens: u.CompletionTokens, TotalTokens: u.PromptTokens + u.CompletionTokens}
	usage.PromptTokensDetails.CachedTokens = u.CachedTokens
	return usage
}

// HTTPStatus returns the status with which an HTTP service should report an error of these clients:
// 400 for a request that is invalid, too long or not supported, 404 for NOT_FOUND, 429 for a
// full queue, 499 for a cancelled call, 503 for no worker, 504 for a deadline, and 502 for any other
// failure of the worker, such as its refusal of the service's own key. It is 200 for nil, and 500
// for an error from elsewhere.
func HTTPStatus(err error) int {
	switch code := status.Code(err); {
	case err == nil:
		return http.StatusOK
	// These two come first, since the context's cause may be any error.
	case code == codes.Canceled, errors.Is(err, context.Canceled):
		return statusCallerLeft
	case code == codes.DeadlineExceeded, errors.Is(err, context.DeadlineExceeded):
		return http.StatusGatewayTimeout
	case code == codes.InvalidArgument, code == codes.OutOfRange,
		errors.Is(err, errors.ErrUnsupported), errors.As(err, new(*ContextLengthError)):
		return http.StatusBadRequest
	case code == codes.NotFound:
		return http.StatusNotFound
	case code == codes.ResourceExhausted:
		return http.StatusTooManyRequests
	case code == codes.Unavailable:
		return http.StatusServiceUnavailable
	case errors.As(err, new(*ServerError)), errors.As(err, new(*ProtocolError)):
		return http.StatusBadGateway
	}
	return http.StatusInternalServerError
}
