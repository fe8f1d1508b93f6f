package scheduler

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"iter"
	"strings"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
)

const defaultConcurrency = 32

// Generate runs request to its end and returns every sample. Cancelling ctx ends the work on the
// server.
func (c *Client) Generate(ctx context.Context, request Request) (*Result, error) {
	var result *Result
	err := c.run(ctx, generation{Request: request}, func(event Event) bool {
		result = event.Result
		return true
	})
	if err != nil {
		return nil, err
	}
	return result, nil
}

// GenerateMany runs at most concurrency requests at a time, or 32 if that is not positive. Both
// slices follow the order of requests, and at each position one of them is nil. One failure does
// not stop the rest.
func (c *Client) GenerateMany(ctx context.Context, requests []Request, concurrency int) ([]*Result, []error) {
	if concurrency <= 0 {
		concurrency = defaultConcurrency
	}
	results, failures := make([]*Result, len(requests)), make([]error, len(requests))
	var taken atomic.Int64
	var workers sync.WaitGroup
	for range min(concurrency, len(requests)) {
		workers.Go(func() {
			for i := taken.Add(1) - 1; i < int64(len(requests)); i = taken.Add(1) - 1 {
				results[i], failures[i] = c.Generate(ctx, requests[i])
			}
		})
	}
	workers.Wait()
	return results, failures
}

// Stream yields the samples' tokens as they are made, interleaved. An error is the last thing
// yielded. Leaving the loop or cancelling ctx ends the work on the server.
//
// Nothing is sent until the loop starts, and each loop over the sequence is a new call.
func (c *Client) Stream(ctx context.Context, request Request) iter.Seq2[Event, error] {
	return func(yield func(Event, error) bool) {
		emit := func(event Event) bool { return yield(event, nil) }
		if err := c.run(ctx, generation{Request: request, streamed: true}, emit); err != nil {
			yield(Event{}, err)
		}
	}
}

// An emitter takes each event, and returns false to stop.
type emitter func(event Event) bool

// run makes one call, and returns nil if it ends well or emit asks to stop.
func (c *Client) run(ctx context.Context, request generation, emit emitter) error {
	if request.RequestID == "" {
		request.RequestID = newRequestID()
	}
	if err := request.validate(); err != nil {
		return err
	}
	l, err := c.link(ctx)
	if err != nil {
		return err
	}
	if l.MixesStreamedSamples && request.samples() > 1 {
		request.streamed = false
	}
	send, err := c.prepare(ctx, l, request)
	if err != nil {
		return err
	}
	ctx, call := c.calls.add(ctx, request.RequestID, l.leftovers(ctx, &request))
	defer c.calls.remove(call)

	samples := newDemux(l, &request)
	defer func() {
		if samples.open > 0 {
			call.leave()
		}
	}()
	own := *l
	own.onTrailer = func(trailer metadata.MD) { samples.noteVersions(weightVersions(trailer)) }
	// The last event waits for the trailer, unless the server may never end the stream.
	var last Event
	err = read(ctx, send(ctx, &own), call, samples, func(event Event) bool {
		if event.Result == nil || l.RefusesByAbort && event.Completion.FinishReason == aborted {
			return emit(event)
		}
		last = event
		return true
	})
	if failure := new(ServerError); errors.As(err, &failure) && samples.heard {
		failure.Partial = &samples.result
	}
	if last.Result != nil && !emit(last) {
		return nil
	}
	return err
}

func weightVersions(trailer metadata.MD) []string {
	if joined := strings.Join(trailer.Get("weight-versions"), ","); joined != "" {
		return strings.Split(joined, ",")
	}
	return nil
}

// read emits the events that updates give rise to.
func read(ctx context.Context, updates iter.Seq2[update, error], call *runningCall, samples *demux, emit emitter) error {
	l, request := samples.link, &samples.request.Request
	for u, err := range updates {
		if err != nil {
			if err == errAbandoned || context.Cause(ctx) == errAbandoned || call.confirmsAbort(err) {
				return abortRest(samples, emit)
			}
			return err
		}
		call.progress.Add(1)
		if u.finish != nil {
			if err := failureIn(ctx, l, call, request, u.finish); err != nil {
				return err
			}
		}
		l.restore(request, &u)
		event, ok, err := samples.feed(u)
		if err != nil || ok && !emit(event) {
			return err
		}
		call.progress.Add(1)
	}
	return samples.end()
}

// prepare refuses what this server would not honour, and encodes the rest.
func (c *Client) prepare(ctx context.Context, l *link, request generation) (send generateCall, err error) {
	if request.Text != "" && !l.TakesText {
		return nil, l.unsupported("Text", "it takes only token ids; package text tokenizes for it")
	}
	used := request.usedOptions()
	if err = l.allow(used); err != nil {
		return nil, err
	}
	if l.Unguarded || l.PartlyGuarded {
		if err = c.fitToEngine(ctx, l, &request.Request); err != nil {
			return nil, err
		}
	}
	if request.Request, err = l.adapt(request.Request); err != nil {
		return nil, err
	}
	if send, err = l.encode(&request); err != nil {
		return nil, err
	}
	if err = c.requireExtensions(ctx, l, used); err != nil {
		return nil, err
	}
	return send, c.checkModel(ctx, l, func(model *servedModel) error { return model.checkGeneration(l, &request.Request) })
}

// failureIn returns the error that some engines pass off as a sample's end.
func failureIn(ctx context.Context, l *link, call *runningCall, request *Request, end *finish) error {
	switch {
	case l.FailsByReason && end.reason == "error":
		return &ServerError{Code: codes.Internal, Message: "the engine failed on a sample"}
	case l.RefusesByAbort && end.reason == aborted && !call.abortAsked.Load():
		return explainAbort(ctx, l, request)
	}
	return nil
}

// explainAbort is the error for an "abort" that nobody here asked for. Of its usual causes, only a
// long prompt can be confirmed.
func explainAbort(ctx context.Context, l *link, request *Request) error {
	info, _ := l.withoutRetries().modelInfo(ctx)
	if length, limit := len(request.InputIDs), info.MaxReqInputLen; limit > 0 && length > limit {
		message := fmt.Sprintf("the server aborted a prompt of %d tokens, and its limit is %d", length, limit)
		return &ContextLengthError{
			ServerError: ServerError{Code: codes.Aborted, Message: message}, PromptTokens: length, Limit: limit,
		}
	}
	return &ServerError{Code: codes.Aborted, Message: fmt.Sprintf(
		"the server aborted the request, which is how %s refuses one: check the prompt's length and any constraint", l.Name)}
}

// abortRest ends the unfinished samples on the server's behalf.
func abortRest(samples *demux, emit emitter) error {
	for _, index := range samples.unfinished() {
		event, _, err := samples.feed(update{index: index, finish: &finish{reason: aborted}})
		if err != nil || !emit(event) {
			return err
		}
	}
	return nil
}

// newRequestID returns ids of one length, so that none is a prefix of another.
func newRequestID() string {
	var random [16]byte
	rand.Read(random[:])
	return hex.EncodeToString(random[:])
}
