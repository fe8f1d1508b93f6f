// Package dial makes the connection that each package's Dial owns.
package dial

import (
	"errors"
	"net"
	"net/netip"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/keepalive"
)

const (
	// sglang up to 0.5.9 keeps gRPC's default policy, which hangs up on a client that pings more
	// often than every five minutes during a quiet call.
	pingInterval = 330 * time.Second
	pingTimeout  = 20 * time.Second

	connectTimeout = 20 * time.Second
)

// Worker takes "host:port", "grpc://host:port" or any gRPC target name. The connection is made on
// first use, and options override its plaintext, keepalive and reconnection delays.
func Worker(target string, options []grpc.DialOption) (*grpc.ClientConn, error) {
	address, err := parseTarget(target)
	if err != nil {
		return nil, err
	}
	// Go itself spares only "localhost" and loopback numbers, and not the 0.0.0.0 that servers print.
	if isLocal(address) {
		options = append([]grpc.DialOption{grpc.WithNoProxy()}, options...)
	}
	conn, err := grpc.NewClient(address, append([]grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: pingInterval, Timeout: pingTimeout}),
		// By default gRPC waits a second or more to reconnect, and until then a retry fails at once.
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second},
			MinConnectTimeout: connectTimeout,
		}),
	}, options...)...)
	for _, option := range options {
		if capture, ok := option.(*Capture); ok {
			capture.Conn = conn
		}
	}
	return conn, err
}

// A Capture is a dial option that changes nothing, and receives the connection that [Worker] makes.
// With it, package pool watches the connection of a client that package scheduler dialled.
type Capture struct {
	grpc.EmptyDialOption
	Conn *grpc.ClientConn
}

// isLocal reports whether a target names this machine in a way that no other machine could use.
func isLocal(target string) bool {
	host := strings.TrimPrefix(target[strings.LastIndex(target, "/")+1:], "dns:")
	if name, _, err := net.SplitHostPort(host); err == nil {
		host = name
	}
	if number, err := netip.ParseAddr(strings.Trim(host, "[]")); err == nil {
		return number.Unmap().IsLoopback() || number.Unmap().IsUnspecified()
	}
	return host == "" || strings.HasSuffix("."+strings.TrimSuffix(strings.ToLower(host), "."), ".localhost")
}

func parseTarget(target string) (string, error) {
	scheme, rest, _ := strings.Cut(target, "://")
	switch scheme {
	case "grpc":
		target = strings.TrimSuffix(rest, "/")
	case "http", "https":
		return "", errors.New("want host:port or grpc://host:port, since the Go client speaks only gRPC")
	case "grpcs":
		// gRPC would take the whole URL for a host name, and fail obscurely on the first call.
		return "", errors.New("want host:port or grpc://host:port; for TLS, pass credentials as a dial option")
	}
	if target == "" {
		return "", errors.New("want host:port or grpc://host:port")
	}
	return target, nil
}
