package scheduler

import (
	"context"
	"io"
	"iter"
	"math/rand/v2"
	"path"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/internal/dialect"
)

const (
	firstPause   = 250 * time.Millisecond
	longestPause = 8 * time.Second
)

// A link makes calls, with retries, to a server whose protocol is known. It never changes, so
// goroutines share it. A call that needs other settings makes a copy.
type link struct {
	*dialect.Dialect
	codec      codec
	conn       grpc.ClientConnInterface
	maxRetries int
	// isGuess means that the server answered no probe.
	isGuess bool
	// onTrailer, if set, gets the trailer of each streaming call that ends well.
	onTrailer func(metadata.MD)
}

func (l *link) protocol() Protocol { return Protocol(l.Name) }

// path takes a method of the dialect's service, or "service/method" for one of another.
func (l *link) path(method string) string {
	if strings.Contains(method, "/") {
		return "/" + method
	}
	return "/" + l.Service + "/" + method
}

// withoutRetries is for callers with a loop of their own.
func (l *link) withoutRetries() *link {
	return &link{Dialect: l.Dialect, codec: l.codec, conn: l.conn, isGuess: l.isGuess}
}

// unary makes a call that has one reply, of type R.
func unary[R any](ctx context.Context, l *link, method string, request any) (*R, error) {
	for retries := 0; ; retries++ {
		reply := new(R)
		err := l.conn.Invoke(ctx, l.path(method), request, reply, callOptions()...)
		if err == nil {
			return reply, nil
		}
		if err := l.afterFailure(ctx, method, request, err, retries); err != nil {
			return nil, err
		}
	}
}

// serverStream yields the replies of a streaming call, and cancels it when the loop is left. It
// retries only before the first reply, since a second try could repeat or contradict that.
func serverStream[R any](ctx context.Context, l *link, method string, request any) iter.Seq2[*R, error] {
	return func(yield func(*R, error) bool) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		for retries, heard := 0, false; ; retries++ {
			call, err := open(ctx, l.conn, &grpc.StreamDesc{StreamName: method, ServerStreams: true}, l.path(method), request)
			for err == nil {
				reply := new(R)
				if err = call.RecvMsg(reply); err == nil {
					if heard = true; !yield(reply, nil) {
						return
					}
				}
			}
			switch {
			case err == io.EOF:
				if l.onTrailer != nil {
					l.onTrailer(call.Trailer())
				}
				return
			case heard:
				err = callError(ctx, err)
			default:
				err = l.afterFailure(ctx, method, request, err, retries)
			}
			if err != nil {
				yield(nil, err)
				return
			}
		}
	}
}

// open starts a streaming call that has one request.
func open(
	ctx context.Context, conn grpc.ClientConnInterface, kind *grpc.StreamDesc, path string, request any,
) (grpc.ClientStream, error) {
	call, err := conn.NewStream(ctx, kind, path, callOptions()...)
	if err != nil {
		return nil, err
	}
	// EOF means that the call has ended already, and RecvMsg will say why.
	if err := call.SendMsg(request); err != nil && err != io.EOF {
		return nil, err
	}
	return call, call.CloseSend()
}

// afterFailure returns nil once it is time for the next try, or else the error to report.
func (l *link) afterFailure(ctx context.Context, method string, request any, failure error, retries int) error {
	switch status.Code(failure) {
	case codes.Unimplemented:
		return l.missingRPC(ctx, method, failure)
	case codes.Internal: // gRPC also gives this code to a request that it could not encode.
		if err := validateText(request); err != nil {
			return err
		}
	}
	return pauseBeforeRetry(ctx, failure, retries, l.maxRetries)
}

// missingRPC wraps failure, so that the error keeps the code UNIMPLEMENTED.
func (l *link) missingRPC(ctx context.Context, method string, failure error) error {
	reason := "it answers UNIMPLEMENTED: " + status.Convert(failure).Message()
	if l.isGuess {
		reason += " (" + whatWasTried + ")"
	}
	return &UnsupportedError{Option: path.Base(method), Protocol: l.protocol(), Reason: reason, cause: callError(ctx, failure)}
}

// absentRPC is like missingRPC, for a call that is refused without being sent.
func (l *link) absentRPC(method, reason string) error {
	return &UnsupportedError{
		Option: method, Protocol: l.protocol(), Reason: reason, cause: &ServerError{Code: codes.Unimplemented, Message: reason},
	}
}

func isMissing(err error) bool { return status.Code(err) == codes.Unimplemented }

// pauseBeforeRetry waits and returns nil if failure deserves another try, or else returns it.
func pauseBeforeRetry(ctx context.Context, failure error, retries, maxRetries int) error {
	if status.Code(failure) != codes.Unavailable || retries >= maxRetries {
		return callError(ctx, failure)
	}
	pause := min(firstPause<<min(retries, 8), longestPause)
	pause = pause*3/4 + rand.N(pause/2)
	// UNAVAILABLE says more than the missed deadline that would replace it.
	if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) < 2*pause {
		return callError(ctx, failure)
	}
	return sleep(ctx, pause)
}

func sleep(ctx context.Context, duration time.Duration) error {
	select {
	case <-time.After(duration):
		return nil
	case <-ctx.Done():
		return contextError(ctx)
	}
}

func contextError(ctx context.Context) error {
	return callError(ctx, status.FromContextError(ctx.Err()).Err())
}
