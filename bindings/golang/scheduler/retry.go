package scheduler

import (
	"context"
	"io"
	"iter"
	"math/rand/v2"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

const (
	firstPause   = 250 * time.Millisecond
	longestPause = 8 * time.Second
)

// ask makes a unary call, with retries.
func ask[Q, R any](
	ctx context.Context, c *Client, method func(context.Context, Q, ...grpc.CallOption) (*R, error), request Q,
) (*R, error) {
	for retries := 0; ; retries++ {
		reply, err := method(ctx, request, messageLimits()...)
		if err == nil {
			return reply, nil
		}
		if err := c.pauseBeforeRetry(ctx, err, retries); err != nil {
			return nil, err
		}
	}
}

// follow yields the replies of a streaming call, and cancels it when the loop is left. It retries
// only before the first reply, since a second try could repeat or contradict that.
func follow[Q, R any](
	ctx context.Context, c *Client,
	method func(context.Context, Q, ...grpc.CallOption) (grpc.ServerStreamingClient[R], error), request Q,
) iter.Seq2[*R, error] {
	return func(yield func(*R, error) bool) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		for retries, heard := 0, false; ; retries++ {
			call, err := method(ctx, request, messageLimits()...)
			for err == nil {
				var reply *R
				if reply, err = call.Recv(); err == nil {
					if heard = true; !yield(reply, nil) {
						return
					}
				}
			}
			switch {
			case err == io.EOF:
				return
			case heard:
				err = callError(err)
			default:
				err = c.pauseBeforeRetry(ctx, err, retries)
			}
			if err != nil {
				yield(nil, err)
				return
			}
		}
	}
}

// pauseBeforeRetry returns nil once it is time for the next try, or else the error to report.
func (c *Client) pauseBeforeRetry(ctx context.Context, failure error, retries int) error {
	if status.Code(failure) != codes.Unavailable || retries >= c.maxRetries {
		return callError(failure)
	}
	pause := min(firstPause<<min(retries, 8), longestPause)
	pause = pause*3/4 + rand.N(pause/2)
	// UNAVAILABLE says more than the missed deadline that would replace it.
	if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) < 2*pause {
		return callError(failure)
	}
	return sleep(ctx, pause)
}

func sleep(ctx context.Context, duration time.Duration) error {
	select {
	case <-time.After(duration):
		return nil
	case <-ctx.Done():
		return callError(status.FromContextError(ctx.Err()).Err())
	}
}
