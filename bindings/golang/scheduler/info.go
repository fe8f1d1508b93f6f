package scheduler

import (
	"cmp"
	"context"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const readyPollInterval = 100 * time.Millisecond

// Health is a server's verdict on itself.
type Health struct {
	Healthy bool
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
	ModelPath       string
	TokenizerPath   string
	ServedModelName string
	ModelType       string
	Architectures   []string
	WeightVersion   string
	IsGeneration    bool
	SupportsVision  bool
	VocabSize       int
	// MaxContextLength limits prompt and output together. MaxReqInputLen is the longest prompt that
	// the server accepts.
	MaxContextLength int
	MaxReqInputLen   int
	// The token ids are signed, as a server may say -1 for a token that the model lacks.
	EOSTokenIDs []int32
	BOSTokenID  int32
	PadTokenID  int32
	NumLabels   int
	// Labels holds a classifier's labels, by class.
	Labels map[int]string
	// DefaultSampling holds the model's own generation defaults. The client does not apply them.
	DefaultSampling map[string]any
}

// ModelInfo calls GetModelInfo.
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
	Extensions     []string
	ActiveRequests int
	IsPaused       bool
	// LastOutput is when the engine last produced any. It is zero if the server does not say.
	LastOutput        time.Time
	Uptime            time.Duration
	Version           string
	ServerType        string
	MaxTotalNumTokens int
}

// ServerInfo calls GetServerInfo.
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
