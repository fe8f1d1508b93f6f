package text

import (
	"context"
	"iter"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// A Backend is what a [Client] sends token ids to: one worker as a [*scheduler.Client], or several as
// a *pool.Pool. Each method means what that of [scheduler.Client] does.
//
// A Backend of your own may wrap either, for example to count calls or to cap MaxNewTokens. Over a pool
// of mixed protocols it should pass on the context, RequestID and InputIDs that it is given. Otherwise
// a request keeps the form that suits the worker of [Client.Server], which another may refuse. It must
// not send one request to two pools at once.
type Backend interface {
	// Stream yields a request's tokens as they are made.
	Stream(ctx context.Context, request scheduler.Request) iter.Seq2[scheduler.Event, error]
	// Embed returns one input's vector, or a classifier's raw scores.
	Embed(ctx context.Context, request scheduler.EmbedRequest) ([]float32, error)
	// Score rates a continuation after a prompt.
	Score(ctx context.Context, prompt scheduler.Request, continuation []uint32) (scheduler.Score, error)
	// Abort ends the request with this id, and reports whether it was known.
	Abort(ctx context.Context, requestID string) (bool, error)
	// Health asks whether the backend can serve.
	Health(ctx context.Context) (scheduler.Health, error)
	// Loads says how busy the backend is.
	Loads(ctx context.Context, include ...string) ([]scheduler.Load, error)
	// Protocol names the protocol of a worker.
	Protocol(ctx context.Context) (scheduler.Protocol, error)
	// ModelInfo describes the served model.
	ModelInfo(ctx context.Context) (scheduler.ModelInfo, error)
	// ServerInfo returns a worker's settings and state.
	ServerInfo(ctx context.Context) (scheduler.ServerInfo, error)
	// TokenizerArchive returns the tokenizer's files as a ZIP archive.
	TokenizerArchive(ctx context.Context) ([]byte, error)
}

// Backend returns what the client sends its calls to.
func (c *Client) Backend() Backend { return c.tokens }

// Scheduler returns the token client that shares this client's connection, with a method for every
// RPC. It is nil if the backend is anything else, such as a pool.
func (c *Client) Scheduler() *scheduler.Client {
	client, _ := c.tokens.(*scheduler.Client)
	return client
}
