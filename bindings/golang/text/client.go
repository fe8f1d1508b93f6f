// Package text generates from text on one worker or a pool of them, and streams text back.
//
// It adds a tokenizer to package scheduler, whose options and errors it shares. By default the
// tokenizer is the worker's own, so only the address is needed.
package text

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/internal/dialect"
	"example.com/sglang-scheduler/bindings/golang/internal/serving"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

// A Client talks to one [Backend]. It is safe for concurrent use, as nothing in it changes once it is made.
type Client struct {
	settings
	tokens Backend
	// server is the worker that answered when the client was made. A pool may pick another for a call.
	server serving.Server
	// markers are the special tokens that stay in the text, though the others do not.
	markers []uint32
	// ownedConn is nil if the connection is the caller's.
	ownedConn io.Closer
}

// An Option configures [Dial], [NewClient] or [NewClientOn].
type Option func(*settings)

type settings struct {
	tokenizer    *tokenizer.Tokenizer
	keepSpecials bool
	tokenOptions []scheduler.Option
}

// WithTokenizer uses t, and does not ask the worker for its own.
func WithTokenizer(t *tokenizer.Tokenizer) Option { return func(s *settings) { s.tokenizer = t } }

// WithSpecialTokens keeps special tokens in the text, except one that stops a sample.
func WithSpecialTokens() Option { return func(s *settings) { s.keepSpecials = true } }

// WithClientOptions passes options to the [scheduler.Client] that [Dial] or [NewClient] makes.
func WithClientOptions(options ...scheduler.Option) Option {
	return func(s *settings) { s.tokenOptions = append(s.tokenOptions, options...) }
}

// WithProtocol is [scheduler.WithProtocol].
func WithProtocol(protocol scheduler.Protocol) Option {
	return WithClientOptions(scheduler.WithProtocol(protocol))
}

// WithVocabSize is [scheduler.WithVocabSize].
func WithVocabSize(size int) Option { return WithClientOptions(scheduler.WithVocabSize(size)) }

// WithAPIKey is [scheduler.WithAPIKey].
func WithAPIKey(key string) Option { return WithClientOptions(scheduler.WithAPIKey(key)) }

// WithDialOptions adds gRPC options to [Dial], such as TLS credentials or interceptors.
func WithDialOptions(options ...grpc.DialOption) Option {
	return WithClientOptions(scheduler.WithDialOptions(options...))
}

func apply(options []Option) (s settings) {
	for _, option := range options {
		option(&s)
	}
	return s
}

// Dial is [NewClient] on a connection of its own. It takes the targets that [scheduler.Dial] does.
func Dial(ctx context.Context, target string, options ...Option) (*Client, error) {
	s := apply(options)
	tokens, err := scheduler.Dial(target, s.tokenOptions...)
	if err != nil {
		return nil, fmt.Errorf("text: %w", err)
	}
	client, err := newClient(ctx, tokens, s)
	if err != nil {
		tokens.Close()
		return nil, err
	}
	client.ownedConn = tokens
	return client, nil
}

// NewClient asks the worker for its settings and its tokenizer, so the worker must be up. Only that
// is bound by ctx. The connection remains the caller's to close.
func NewClient(ctx context.Context, conn grpc.ClientConnInterface, options ...Option) (*Client, error) {
	s := apply(options)
	return newClient(ctx, scheduler.NewClient(conn, s.tokenOptions...), s)
}

// NewClientOn is [NewClient] on a backend that exists already, such as a pool, of which one worker
// must be up. The backend remains the caller's to close. It has its own client options, so those are
// refused here.
func NewClientOn(ctx context.Context, backend Backend, options ...Option) (*Client, error) {
	s := apply(options)
	if len(s.tokenOptions) > 0 {
		return nil, errors.New("text: NewClientOn cannot apply client or dial options; give them to the backend when it is made")
	}
	return newClient(ctx, backend, s)
}

func newClient(ctx context.Context, backend Backend, s settings) (*Client, error) {
	client := &Client{settings: s, tokens: backend}
	protocol, err := client.tokens.Protocol(ctx)
	if err != nil {
		return nil, fmt.Errorf("text: cannot read the server's settings: %w", err)
	}
	info, err := client.tokens.ServerInfo(ctx)
	if err != nil && status.Code(err) != codes.Unimplemented {
		return nil, fmt.Errorf("text: cannot read the server's settings: %w", err)
	}
	client.server = serving.Server{Dialect: dialect.Named(string(protocol)), Args: info.ServerArgs}
	if client.server.Dialect == nil {
		return nil, fmt.Errorf("text: the backend names the unknown protocol %q", protocol)
	}
	if client.tokenizer == nil {
		if err := client.findTokenizer(ctx); err != nil {
			return nil, fmt.Errorf("text: %w (WithTokenizer supplies a local one)", err)
		}
	}
	return client, nil
}

// Tokenizer returns the tokenizer in use. It is nil if none was found and the worker does that work.
func (c *Client) Tokenizer() *tokenizer.Tokenizer { return c.tokenizer }

// Server returns the worker's protocol, and the ServerArgs that it had when the client was made. On a
// pool they are those of one worker.
func (c *Client) Server() (scheduler.Protocol, map[string]any) {
	return scheduler.Protocol(c.server.Name), maps.Clone(c.server.Args)
}

// Keeping returns a client whose text keeps the special tokens among ids, except one that stops a
// sample. It shares c's connection. Without a tokenizer, its calls fail.
func (c *Client) Keeping(ids ...uint32) *Client {
	keeping := *c
	keeping.markers = slices.Concat(c.markers, ids)
	return &keeping
}

// Close closes the connection that [Dial] made, which cancels calls in progress. It does nothing to
// a client from [NewClient] or [NewClientOn].
func (c *Client) Close() error {
	if c.ownedConn == nil {
		return nil
	}
	return c.ownedConn.Close()
}
