package schedulertest

import (
	"context"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
)

// A client that is meant to fail its handshake never connects, so the wait for it has an end.
const noticeTimeout = 5 * time.Second

// connections knows the connections that a fixture's clients have used. Left alone, each would fail
// calls after a restart until its next attempt to connect, and tests would depend on timing.
type connections struct {
	// used has keys of type *grpc.ClientConn.
	used sync.Map
}

func (c *connections) dialOptions() []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithChainUnaryInterceptor(func(
			ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption,
		) error {
			c.used.LoadOrStore(conn, nil)
			return invoke(ctx, method, request, reply, conn, options...)
		}),
		grpc.WithChainStreamInterceptor(func(
			ctx context.Context, kind *grpc.StreamDesc, conn *grpc.ClientConn, method string, open grpc.Streamer, options ...grpc.CallOption,
		) (grpc.ClientStream, error) {
			c.used.LoadOrStore(conn, nil)
			return open(ctx, kind, conn, method, options...)
		}),
	}
}

// awaitLoss returns once every connection has noticed that the server is gone.
func (c *connections) awaitLoss(ctx context.Context) {
	for key := range c.used.Range {
		key.(*grpc.ClientConn).WaitForStateChange(ctx, connectivity.Ready)
	}
}

// reconnect returns once no connection would fail a call for an attempt that it made earlier.
func (c *connections) reconnect(ctx context.Context) {
	for key := range c.used.Range {
		conn := key.(*grpc.ClientConn)
		for state := conn.GetState(); state == connectivity.Connecting || state == connectivity.TransientFailure; state = conn.GetState() {
			conn.ResetConnectBackoff()
			if !conn.WaitForStateChange(ctx, state) {
				break
			}
		}
	}
}
