// Package apikey sends a server's key with each call.
package apikey

import (
	"context"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"
)

// Credentials sends key as a bearer token, and nothing if it is empty.
func Credentials(key string) credentials.PerRPCCredentials {
	return bearer(func() string { return key })
}

// A bearer returns the key. It is a function so that printing a client cannot show the key.
type bearer func() string

func (b bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	switch key := b(); {
	case key == "":
		return nil, nil
	case strings.ContainsFunc(key, func(r rune) bool { return r < ' ' || r > '~' }):
		return nil, status.Error(codes.Unauthenticated, "the API key must be printable ASCII text")
	default:
		return map[string]string{"authorization": "Bearer " + key}, nil
	}
}

// RequireTransportSecurity is false, since workers often listen in plaintext on a private network.
func (bearer) RequireTransportSecurity() bool { return false }

// Wrap returns conn with key added to every call.
func Wrap(conn grpc.ClientConnInterface, key string) grpc.ClientConnInterface {
	if key == "" {
		return conn
	}
	return keyed{conn, grpc.PerRPCCredentials(Credentials(key))}
}

// A keyed connection adds the key to every call.
type keyed struct {
	conn grpc.ClientConnInterface
	key  grpc.CallOption
}

func (k keyed) Invoke(ctx context.Context, method string, request, reply any, options ...grpc.CallOption) error {
	return k.conn.Invoke(ctx, method, request, reply, append([]grpc.CallOption{k.key}, options...)...)
}

func (k keyed) NewStream(
	ctx context.Context, kind *grpc.StreamDesc, method string, options ...grpc.CallOption,
) (grpc.ClientStream, error) {
	return k.conn.NewStream(ctx, kind, method, append([]grpc.CallOption{k.key}, options...)...)
}
