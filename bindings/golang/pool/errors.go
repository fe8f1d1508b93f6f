package pool

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

var (
	// ErrNoWorker is matched by the error for a call that no worker could take. Its text says why for
	// each worker. It is also a [scheduler.ServerError], whose code is RESOURCE_EXHAUSTED if a worker was
	// full, and otherwise UNAVAILABLE.
	ErrNoWorker = errors.New("pool: no worker can take the call")
	// ErrDifferentModel is wrapped by the error for a worker whose model or tokenizer is not the pool's.
	ErrDifferentModel = errors.New("pool: the workers serve different models")
	// ErrClosed is the error of a call on a closed pool. Its gRPC code is CANCELLED.
	ErrClosed = status.Error(codes.Canceled, "pool: the pool is closed")

	errShutDown = status.Error(codes.Unavailable, "it aborted the request as it shut down")
	errSlow     = errors.New("it sent no token within the first-token timeout")
)

// isBusyOrGone reports whether a worker is full, draining or dead. A server that stops cancels its calls.
func isBusyOrGone(err error) bool {
	code := status.Code(err)
	return code == codes.Unavailable || code == codes.ResourceExhausted || code == codes.Canceled
}

// isWorkersFault reports whether a call failed for a reason that is not in the request. INTERNAL does not
// count, since older SGLang servers answer bad input with it.
func isWorkersFault(err error) bool {
	return err == errSlow || isBusyOrGone(err) || errors.As(err, new(*scheduler.IncompleteStreamError))
}

// hasPartial reports whether a token had arrived before err. A worker may send a message without one.
func hasPartial(err error) bool {
	var partial *scheduler.Result
	if failure := new(scheduler.ServerError); errors.As(err, &failure) {
		partial = failure.Partial
	} else if cut := new(scheduler.IncompleteStreamError); errors.As(err, &cut) {
		partial = cut.Partial
	}
	return partial != nil && slices.ContainsFunc(partial.Completions, hasTokens)
}

func hasTokens(sample scheduler.Completion) bool { return len(sample.TokenIDs) > 0 }

func isEmptyAbort(sample *scheduler.Completion) bool {
	return sample != nil && sample.FinishReason == "abort" && !hasTokens(*sample)
}

// A failure is why one worker did not serve a call.
type failure struct {
	worker *worker
	err    error
}

// exhausted returns the error for a call that has no worker left to try.
func (p *Pool) exhausted(failures []failure) error {
	if p.ctx.Err() != nil {
		return ErrClosed
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	code, mayPass := codes.Unavailable, len(failures) == 0
	var reasons []string
	for _, f := range failures {
		reasons = append(reasons, fmt.Sprintf("%s: %v", f.worker.target, f.err))
		mayPass = mayPass || !errors.Is(f.err, errors.ErrUnsupported)
		if status.Code(f.err) == codes.ResourceExhausted {
			code = codes.ResourceExhausted
		}
	}
	var untried []string
	for _, w := range p.workers {
		if !slices.ContainsFunc(failures, func(f failure) bool { return f.worker == w }) {
			untried = append(untried, fmt.Sprintf("%s: %v", w.target, cmp.Or(w.err, errors.New("it is "+string(w.state)))))
		}
	}
	others := strings.Join(untried, "; ")
	switch {
	case mayPass:
		message := cmp.Or(strings.Join(append(reasons, untried...), "; "), "the pool is empty")
		return noWorkerError{&scheduler.ServerError{Code: code, Message: message}}
	case others != "":
		return fmt.Errorf("%w (the other workers take no calls: %s)", failures[0].err, others)
	}
	return failures[0].err
}

// A noWorkerError is both [ErrNoWorker] and a server's error, so code written for one worker handles it.
type noWorkerError struct{ *scheduler.ServerError }

func (e noWorkerError) Error() string   { return fmt.Sprintf("%v: %s", ErrNoWorker, e.Message) }
func (e noWorkerError) Unwrap() []error { return []error{ErrNoWorker, e.ServerError} }
