package scheduler

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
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
	return l.health(ctx)
}

func (l *link) health(ctx context.Context) (Health, error) {
	reply, err := unary[sglangpb.HealthCheckResponse](ctx, l, "HealthCheck", l.healthRequest())
	return Health{Healthy: reply.GetHealthy(), Message: reply.GetMessage()}, err
}

// WaitUntilReady returns once the server is reachable and healthy. If ctx ends first, the error
// says what was wrong last.
func (c *Client) WaitUntilReady(ctx context.Context) error {
	problem := "it did not answer"
	for {
		var health Health
		l, err := c.tryLink(ctx)
		if err == nil {
			health, err = l.withoutRetries().health(ctx)
		}
		switch code := status.Code(err); {
		case health.Healthy:
			return nil
		case code == codes.OK:
			problem = cmp.Or(health.Message, "it is unhealthy")
		case code == codes.Unavailable:
			problem = status.Convert(err).Message()
		case code == codes.DeadlineExceeded || code == codes.Canceled:
			return &ServerError{Code: code, Message: "the server is not ready: " + problem}
		default:
			return err
		}
		if err := sleep(ctx, readyPollInterval); err != nil {
			return &ServerError{Code: status.Code(err), Message: "the server is not ready: " + problem}
		}
	}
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
	// MaxContextLength limits prompt and output together, and MaxReqInputLen the prompt.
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
	reply, err := l.codec.modelInfo(ctx, l)
	if err != nil {
		return ModelInfo{}, err
	}
	info := ModelInfo{
		ModelPath:        reply.ModelPath,
		TokenizerPath:    reply.TokenizerPath,
		ServedModelName:  reply.ServedModelName,
		ModelType:        reply.ModelType,
		Architectures:    reply.Architectures,
		WeightVersion:    reply.WeightVersion,
		IsGeneration:     reply.IsGeneration,
		SupportsVision:   reply.SupportsVision,
		VocabSize:        int(reply.VocabSize),
		MaxContextLength: int(reply.MaxContextLength),
		MaxReqInputLen:   int(reply.MaxReqInputLen),
		EOSTokenIDs:      reply.EosTokenIds,
		BOSTokenID:       reply.BosTokenId,
		PadTokenID:       reply.PadTokenId,
		NumLabels:        int(reply.NumLabels),
	}
	if l.placeholderModel {
		info.VocabSize, info.MaxContextLength, info.SupportsVision = 0, 0, false
		info.EOSTokenIDs, info.BOSTokenID, info.PadTokenID = nil, -1, -1
	}
	if err := errors.Join(
		json.Unmarshal([]byte(cmp.Or(reply.Id2LabelJson, "null")), &info.Labels),
		json.Unmarshal([]byte(cmp.Or(reply.DefaultSamplingParamsJson, "null")), &info.DefaultSampling),
	); err != nil {
		return ModelInfo{}, protocolErrorf("GetModelInfo holds invalid JSON: %v", err)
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
	reply, err := l.codec.serverInfo(ctx, l)
	if err != nil {
		return ServerInfo{}, err
	}
	info := ServerInfo{
		ServerArgs:        reply.ServerArgs.AsMap(),
		SchedulerInfo:     reply.SchedulerInfo.AsMap(),
		ActiveRequests:    int(reply.ActiveRequests),
		IsPaused:          reply.IsPaused,
		LastOutput:        unixTime(reply.LastReceiveTimestamp),
		Uptime:            time.Duration(reply.UptimeSeconds * float64(time.Second)),
		Version:           reply.SglangVersion,
		ServerType:        reply.ServerType,
		MaxTotalNumTokens: int(reply.MaxTotalNumTokens),
	}
	for _, name := range reply.SchedulerInfo.GetFields()["extensions"].GetListValue().GetValues() {
		info.Extensions = append(info.Extensions, name.GetStringValue())
	}
	return info, nil
}

// TokenizerArchive returns the tokenizer's files as a ZIP archive, checked against its SHA-256.
func (c *Client) TokenizerArchive(ctx context.Context) ([]byte, error) {
	l, err := c.link(ctx)
	if err != nil {
		return nil, err
	}
	var archive []byte
	var digest string
	for piece, err := range serverStream[sglangpb.GetTokenizerChunk](ctx, l, "GetTokenizer", &sglangpb.GetTokenizerRequest{}) {
		if err != nil {
			return nil, err
		}
		if len(archive)+len(piece.Data) > maxMessageBytes {
			return nil, protocolErrorf("the archive from GetTokenizer is over %d bytes", maxMessageBytes)
		}
		archive, digest = append(archive, piece.Data...), piece.Sha256
	}
	if digest != "" && digest != fmt.Sprintf("%x", sha256.Sum256(archive)) {
		return nil, protocolErrorf("the archive from GetTokenizer does not match its SHA-256")
	}
	return archive, nil
}

func unixTime(seconds float64) time.Time {
	if seconds == 0 {
		return time.Time{}
	}
	return time.UnixMicro(int64(seconds * 1e6))
}
