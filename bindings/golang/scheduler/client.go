// Package scheduler is a client for SGLang's scheduler gRPC protocol. It works on token ids.
//
// [Dial] or [NewClient] makes a [Client]. [Client.Generate] returns whole samples, and
// [Client.Stream] yields their tokens as they are made. Failures are a [ServerError], a
// [ProtocolError], an [UnsupportedError] or [ErrInvalidRequest].
package scheduler

import (
	"errors"
	"fmt"
	"io"
	"strings"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

const (
	// SGLang's own limit. A long prompt's logprobs easily pass gRPC's default of 4 MiB.
	maxMessageBytes = 256 << 20

	// sglang up to 0.5.9 keeps gRPC's default policy, which hangs up on a client that pings more
	// often than every five minutes during a quiet call.
	pingInterval = 330 * time.Second
	pingTimeout  = 20 * time.Second
)

// A Client talks to one worker. It is safe for concurrent use.
type Client struct {
	stub        sglangpb.SglangSchedulerClient
	ownedConn   io.Closer // nil if the connection is the caller's
	honoursSeed atomic.Bool
}

// An Option configures [Dial].
type Option func(*settings)

type settings struct{ dialOptions []grpc.DialOption }

// WithDialOptions adds gRPC options, such as TLS credentials or interceptors. They override Dial's
// own credentials and keepalive.
func WithDialOptions(options ...grpc.DialOption) Option {
	return func(s *settings) { s.dialOptions = append(s.dialOptions, options...) }
}

// Dial returns a client for target: "host:port", "grpc://host:port" or any gRPC target name. The
// connection is plaintext by default and is made on first use, so an unreachable server is reported
// by the first call.
func Dial(target string, options ...Option) (*Client, error) {
	address, err := parseTarget(target)
	if err != nil {
		return nil, fmt.Errorf("scheduler: target %q: %w", target, err)
	}
	s := settings{dialOptions: []grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: pingInterval, Timeout: pingTimeout}),
	}}
	for _, option := range options {
		option(&s)
	}
	conn, err := grpc.NewClient(address, s.dialOptions...)
	if err != nil {
		return nil, fmt.Errorf("scheduler: target %q: %w", target, err)
	}
	client := NewClient(conn)
	client.ownedConn = conn
	return client, nil
}

// NewClient returns a client that uses conn, which remains the caller's to close. Its calls allow
// messages of 256 MiB, whatever conn's defaults are.
func NewClient(conn grpc.ClientConnInterface) *Client {
	return &Client{stub: sglangpb.NewSglangSchedulerClient(conn)}
}

// Close closes the connection that [Dial] made, which cancels calls in progress. It does nothing to
// a client from [NewClient].
func (c *Client) Close() error {
	if c.ownedConn == nil {
		return nil
	}
	return c.ownedConn.Close()
}

func parseTarget(target string) (string, error) {
	scheme, rest, _ := strings.Cut(target, "://")
	switch scheme {
	case "grpc":
		target = strings.TrimSuffix(rest, "/")
	case "http", "https", "grpcs":
		// gRPC would take the whole URL for a host name, and fail obscurely on the first call.
		return "", errors.New("want host:port or grpc://host:port; for TLS, use WithDialOptions")
	}
	if target == "" {
		return "", errors.New("want host:port or grpc://host:port")
	}
	return target, nil
}

func messageLimits() []grpc.CallOption {
	return []grpc.CallOption{
		grpc.MaxCallRecvMsgSize(maxMessageBytes),
		grpc.MaxCallSendMsgSize(maxMessageBytes),
	}
}
