package scheduler

import (
	"cmp"
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const readyPollInterval = 100 * time.Millisecond

// Health is a server's answer to a health check.
type Health struct {
	// Healthy reports whether the engine can serve requests.
	Healthy bool
	// Message is the server's explanation, if it gave one.
	Message string
}

// Health asks whether the engine works. SGLang's own servers can take 20 s to answer.
func (c *Client) Health(ctx context.Context) (Health, error) {
	l, err := c.link(ctx)
	if err != nil {
		return Health{}, err
	}
	return l.codec.health(ctx, l)
}

// WaitUntilReady returns once the server is reachable and healthy. If ctx ends first, the error
// says what was wrong last.
func (c *Client) WaitUntilReady(ctx context.Context) error {
	problem := "it did not answer"
	for {
		var health Health
		l, err := c.tryLink(ctx)
		if err == nil {
			health, err = l.codec.health(ctx, l.withoutRetries())
		}
		switch code := status.Code(err); {
		case health.Healthy:
			return nil
		case code == codes.OK:
			problem = cmp.Or(health.Message, "it is unhealthy")
		case code == codes.Unavailable:
			problem = status.Convert(err).Message()
		case code == codes.DeadlineExceeded || code == codes.Canceled:
			return notReady(ctx, code, problem)
		default:
			return err
		}
		if err := sleep(ctx, readyPollInterval); err != nil {
			return notReady(ctx, status.Code(err), problem)
		}
	}
}

func notReady(ctx context.Context, code codes.Code, problem string) error {
	return &ServerError{Code: code, Message: "the server is not ready: " + problem, cause: causeOf(ctx, code)}
}

// ModelInfo describes the served model. SGLang's own servers send placeholders, which are left out:
// there VocabSize, MaxContextLength, SupportsVision and EOSTokenIDs are zero, and the other ids -1.
type ModelInfo struct {
	// ModelPath is the folder or the Hugging Face name that the server loaded the model from.
	ModelPath string
	// TokenizerPath is the folder or the Hugging Face name of the tokenizer.
	TokenizerPath string
	// ServedModelName is the name under which the server offers the model.
	ServedModelName string
	// ModelType is the model_type of the model's config.json, such as "llama".
	ModelType string
	// Architectures holds the class names in config.json, such as "LlamaForCausalLM".
	Architectures []string
	// WeightVersion is the label of the weights in use, which an update of the weights may change.
	WeightVersion string
	// IsGeneration is true for a model that generates, and false for one that embeds or classifies.
	IsGeneration bool
	// SupportsVision reports whether the model takes images.
	SupportsVision bool
	// VocabSize is the number of token ids, so every valid id is below it.
	VocabSize int
	// MaxContextLength limits prompt and output together. MaxReqInputLen is the longest prompt that
	// the server accepts.
	MaxContextLength int
	MaxReqInputLen   int
	// EOSTokenIDs end a sequence, BOSTokenID begins one and PadTokenID pads one. They are signed, as a
	// server may say -1 for a token that the model lacks.
	EOSTokenIDs []int32
	BOSTokenID  int32
	PadTokenID  int32
	// NumLabels is the number of a classifier's classes.
	NumLabels int
	// Labels holds a classifier's labels, by class.
	Labels map[int]string
	// DefaultSampling holds the model's own generation defaults. The client does not apply them.
	DefaultSampling map[string]any
}

// ModelInfo asks the worker which model it serves, and for that model's limits and special tokens.
func (c *Client) ModelInfo(ctx context.Context) (ModelInfo, error) {
	l, err := c.link(ctx)
	if err != nil {
		return ModelInfo{}, err
	}
	return l.modelInfo(ctx)
}

func (l *link) modelInfo(ctx context.Context) (ModelInfo, error) {
	info, err := l.codec.modelInfo(ctx, l)
	if err != nil {
		return ModelInfo{}, err
	}
	if l.PlaceholderModelInfo {
		info.VocabSize, info.MaxContextLength, info.SupportsVision = 0, 0, false
		info.EOSTokenIDs, info.BOSTokenID, info.PadTokenID = nil, -1, -1
	}
	if l.OverstatesLongestPrompt && info.MaxReqInputLen > 0 {
		info.MaxReqInputLen--
	}
	if l.Unguarded {
		correctModel(&info)
	}
	return info, nil
}

// ServerInfo holds a server's settings and state.
type ServerInfo struct {
	// ServerArgs and SchedulerInfo hold JSON values, so every number is a float64. vLLM has only
	// ServerArgs, under its schema's field names.
	ServerArgs    map[string]any
	SchedulerInfo map[string]any
	// Extensions lists what the server offers beyond the protocol.
	Extensions []string
	// ActiveRequests counts the requests that have arrived and not ended.
	ActiveRequests int
	// IsPaused reports whether generation is paused, as for an update of the weights.
	IsPaused bool
	// LastOutput is when the engine last produced output. It is zero if the server does not say.
	LastOutput time.Time
	// Uptime is how long the server has been running.
	Uptime time.Duration
	// Version is the version of the engine's software.
	Version string
	// ServerType is the server's own word for its kind, such as "grpc".
	ServerType string
	// MaxTotalNumTokens is how many tokens the KV cache has room for.
	MaxTotalNumTokens int
}

// ServerInfo asks the worker for the settings that it was started with, and for its present state.
func (c *Client) ServerInfo(ctx context.Context) (ServerInfo, error) {
	l, err := c.link(ctx)
	if err != nil {
		return ServerInfo{}, err
	}
	return l.codec.serverInfo(ctx, l)
}

// TokenizerArchive returns the tokenizer's files as a ZIP archive, checked against its SHA-256.
func (c *Client) TokenizerArchive(ctx context.Context) ([]byte, error) {
	l, err := c.link(ctx)
	if err != nil {
		return nil, err
	}
	return l.codec.tokenizerArchive(ctx, l)
}
