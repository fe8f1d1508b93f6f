// Package scheduler is a client for SGLang's scheduler gRPC protocol, in all its revisions, for
// vLLM's, and for both engines' own services. It works on token ids, and finds out which
// [Protocol] a server speaks.
//
// [Dial] or [NewClient] makes a [Client]. [Client.Generate] returns whole samples, and
// [Client.Stream] yields their tokens as they are made. Every other RPC has a method too. Failures
// are a [ServerError], a [ProtocolError], an [UnsupportedError] or [ErrInvalidRequest].
package scheduler

import (
	"fmt"
	"io"
	"sync/atomic"

	"google.golang.org/grpc"

	"example.com/sglang-scheduler/bindings/golang/internal/apikey"
	"example.com/sglang-scheduler/bindings/golang/internal/dial"
)

const (
	// This is SGLang's own limit. A long prompt's logprobs easily pass gRPC's default of 4 MiB.
	maxMessageBytes = 256 << 20

	defaultMaxRetries = 2
)

// A Client talks to one worker. It is safe for concurrent use. It learns the worker's protocol once,
// and keeps it for life.
type Client struct {
	conn grpc.ClientConnInterface
	// ownedConn is nil if the connection is the caller's.
	ownedConn  io.Closer
	maxRetries int
	// named is empty if the protocol is to be detected.
	named Protocol
	// detecting is the lock around detection. It is a channel so that a context can end the wait.
	detecting chan struct{}
	// linked is nil until the protocol is known.
	linked atomic.Pointer[link]
	// traits and model hold what the server last said, and are nil until it has been asked.
	traits atomic.Pointer[traits]
	model  atomic.Pointer[servedModel]
	// learning is the lock around asking about the model.
	learning chan struct{}
	// vocabSize is 0 unless the caller stated it.
	vocabSize int
	calls     callSet
}

// An Option configures [Dial] or [NewClient].
type Option func(*settings)

type settings struct {
	dialOptions []grpc.DialOption
	maxRetries  int
	protocol    Protocol
	apiKey      string
	vocabSize   int
}

func settingsOf(options []Option) settings {
	s := settings{maxRetries: defaultMaxRetries}
	for _, option := range options {
		option(&s)
	}
	return s
}

// WithMaxRetries sets how often a call is repeated after UNAVAILABLE. The default is 2, and 0 turns
// retries off. A call is never repeated once a message has arrived.
func WithMaxRetries(count int) Option {
	return func(s *settings) { s.maxRetries = count }
}

// WithProtocol names the server's protocol, so that it is not detected. The empty name detects it.
// A wrong name can exchange wrong values with no error.
func WithProtocol(protocol Protocol) Option {
	return func(s *settings) { s.protocol = protocol }
}

// WithVocabSize states the size of the model's vocabulary, for a server that neither checks token
// ids nor tells that size. A size below 1 states nothing.
func WithVocabSize(size int) Option {
	return func(s *settings) { s.vocabSize = max(size, 0) }
}

// WithAPIKey sends key with every call, as "authorization: Bearer KEY". The empty key sends nothing.
func WithAPIKey(key string) Option {
	return func(s *settings) { s.apiKey = key }
}

// WithDialOptions adds gRPC options, such as TLS credentials or interceptors. They override Dial's
// own credentials, keepalive and reconnection delays. [NewClient] ignores them.
func WithDialOptions(options ...grpc.DialOption) Option {
	return func(s *settings) { s.dialOptions = append(s.dialOptions, options...) }
}

// Dial returns a client for target: "host:port", "grpc://host:port" or any gRPC target name. The
// connection is plaintext by default and is made on first use, so an unreachable server is reported
// by the first call.
func Dial(target string, options ...Option) (*Client, error) {
	if named := settingsOf(options).protocol; named != "" {
		if _, _, err := lookUp(named); err != nil {
			return nil, err
		}
	}
	conn, err := dial.Worker(target, settingsOf(options).dialOptions)
	if err != nil {
		return nil, fmt.Errorf("scheduler: target %q: %w", target, err)
	}
	client := NewClient(conn, options...)
	client.ownedConn = conn
	return client, nil
}

// NewClient returns a client that uses conn, which remains the caller's to close. Its calls allow
// messages of 256 MiB, whatever conn's defaults are.
func NewClient(conn grpc.ClientConnInterface, options ...Option) *Client {
	s := settingsOf(options)
	return &Client{
		conn: apikey.Wrap(conn, s.apiKey), maxRetries: s.maxRetries, named: s.protocol, vocabSize: s.vocabSize,
		detecting: make(chan struct{}, 1), learning: make(chan struct{}, 1),
	}
}

// Close closes the connection that [Dial] made, which cancels calls in progress. It does nothing to
// a client from [NewClient].
func (c *Client) Close() error {
	if c.ownedConn == nil {
		return nil
	}
	c.calls.leaveAll()
	return c.ownedConn.Close()
}

func callOptions() []grpc.CallOption {
	return []grpc.CallOption{
		grpc.StaticMethod(),
		grpc.MaxCallRecvMsgSize(maxMessageBytes),
		grpc.MaxCallSendMsgSize(maxMessageBytes),
	}
}
