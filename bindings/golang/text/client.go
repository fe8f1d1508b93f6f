// Package text generates from text on one worker, and streams text back.
//
// It adds a tokenizer to package scheduler, whose options and errors it shares. By default the
// tokenizer is the worker's own, so only the address is needed.
package text

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/internal/dial"
	"example.com/sglang-scheduler/bindings/golang/internal/dialect"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

// A Client talks to one worker. It is safe for concurrent use, as nothing in it changes once it is made.
type Client struct {
	settings
	tokens *scheduler.Client
	// dialect and serverArgs say whether the server can match a request's stop strings.
	dialect    *dialect.Dialect
	serverArgs map[string]any
	// markers are the special tokens that stay in the text, though the others do not.
	markers []uint32
	// ownedConn is nil if the connection is the caller's.
	ownedConn io.Closer
}

// An Option configures [Dial] or [NewClient].
type Option func(*settings)

type settings struct {
	tokenizer    *tokenizer.Tokenizer
	keepSpecials bool
	tokenOptions []scheduler.Option
	dialOptions  []grpc.DialOption
}

// WithTokenizer uses t, and does not ask the worker for its own.
func WithTokenizer(t *tokenizer.Tokenizer) Option { return func(s *settings) { s.tokenizer = t } }

// WithSpecialTokens keeps special tokens in the text, except one that stops a sample.
func WithSpecialTokens() Option { return func(s *settings) { s.keepSpecials = true } }

// WithProtocol is [scheduler.WithProtocol].
func WithProtocol(protocol scheduler.Protocol) Option {
	return func(s *settings) { s.tokenOptions = append(s.tokenOptions, scheduler.WithProtocol(protocol)) }
}

// WithVocabSize is [scheduler.WithVocabSize].
func WithVocabSize(size int) Option {
	return func(s *settings) { s.tokenOptions = append(s.tokenOptions, scheduler.WithVocabSize(size)) }
}

// WithAPIKey is [scheduler.WithAPIKey].
func WithAPIKey(key string) Option {
	return func(s *settings) { s.tokenOptions = append(s.tokenOptions, scheduler.WithAPIKey(key)) }
}

// WithDialOptions adds gRPC options to [Dial], such as TLS credentials or interceptors.
func WithDialOptions(options ...grpc.DialOption) Option {
	return func(s *settings) { s.dialOptions = append(s.dialOptions, options...) }
}

func apply(options []Option) (s settings) {
	for _, option := range options {
		option(&s)
	}
	return s
}

// Dial is [NewClient] on a connection of its own. It takes the targets that [scheduler.Dial] does.
func Dial(ctx context.Context, target string, options ...Option) (*Client, error) {
	conn, err := dial.Worker(target, apply(options).dialOptions)
	if err != nil {
		return nil, fmt.Errorf("text: target %q: %w", target, err)
	}
	client, err := NewClient(ctx, conn, options...)
	if err != nil {
		conn.Close()
		return nil, err
	}
	client.ownedConn = conn
	return client, nil
}

// NewClient asks the worker for its settings and its tokenizer, so the worker must be up. Only that
// is bound by ctx. The connection remains the caller's to close.
func NewClient(ctx context.Context, conn grpc.ClientConnInterface, options ...Option) (*Client, error) {
	client := &Client{settings: apply(options)}
	client.tokens = scheduler.NewClient(conn, client.tokenOptions...)
	protocol, err := client.tokens.Protocol(ctx)
	if err != nil {
		return nil, fmt.Errorf("text: cannot read the server's settings: %w", err)
	}
	info, err := client.tokens.ServerInfo(ctx)
	if err != nil && status.Code(err) != codes.Unimplemented {
		return nil, fmt.Errorf("text: cannot read the server's settings: %w", err)
	}
	client.dialect, client.serverArgs = dialect.Named(string(protocol)), info.ServerArgs
	if client.tokenizer == nil {
		if err := client.findTokenizer(ctx); err != nil {
			return nil, fmt.Errorf("text: %w (WithTokenizer supplies a local one)", err)
		}
	}
	return client, nil
}

// Tokenizer returns the tokenizer in use. It is nil if none was found and the worker does that work.
func (c *Client) Tokenizer() *tokenizer.Tokenizer { return c.tokenizer }

// Server returns the worker's protocol, and the ServerArgs that it had when the client was made.
func (c *Client) Server() (scheduler.Protocol, map[string]any) {
	return scheduler.Protocol(c.dialect.Name), maps.Clone(c.serverArgs)
}

// Keeping returns a client whose text keeps the special tokens among ids, except one that stops a
// sample. It shares c's connection. Without a tokenizer, its calls fail.
func (c *Client) Keeping(ids ...uint32) *Client {
	keeping := *c
	keeping.markers = slices.Concat(c.markers, ids)
	return &keeping
}

// Close closes the connection that [Dial] made, which cancels calls in progress. It does nothing to
// a client from [NewClient].
func (c *Client) Close() error {
	if c.ownedConn == nil {
		return nil
	}
	return c.ownedConn.Close()
}
