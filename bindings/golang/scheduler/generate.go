package scheduler

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"io"
	"iter"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

// Generate runs request to its end and returns every sample. Cancelling ctx ends the work on the
// server.
func (c *Client) Generate(ctx context.Context, request Request) (*Result, error) {
	var result *Result
	err := c.run(ctx, request, false, func(event Event) bool {
		result = event.Result
		return true
	})
	if err != nil {
		return nil, err
	}
	return result, nil
}

// Stream yields the samples' tokens as they are made, interleaved. An error is the last thing
// yielded. Leaving the loop or cancelling ctx ends the work on the server.
//
// Nothing is sent until the loop starts, and each loop over the sequence is a new call.
func (c *Client) Stream(ctx context.Context, request Request) iter.Seq2[Event, error] {
	return func(yield func(Event, error) bool) {
		if err := c.run(ctx, request, true, func(event Event) bool { return yield(event, nil) }); err != nil {
			yield(Event{}, err)
		}
	}
}

// run makes one call, and returns nil if it ends well or emit asks to stop.
func (c *Client) run(ctx context.Context, request Request, streamed bool, emit func(Event) bool) error {
	// Every server frees a cancelled call's work. No Abort follows: upstream matches its id as a
	// prefix, so aborting "job-1" would also end someone's "job-10".
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	if request.RequestID == "" {
		request.RequestID = newRequestID()
	}
	call, err := c.start(ctx, &request, streamed)
	if err != nil {
		return err
	}
	samples := newDemux(&request, streamed)
	for {
		response, err := call.Recv()
		if err == io.EOF {
			return samples.end()
		}
		if err != nil {
			return callError(err)
		}
		decoded, known, err := decodeResponse(response)
		if err != nil {
			return err
		}
		if !known {
			continue
		}
		event, ok, err := samples.feed(decoded)
		if err != nil {
			return err
		}
		if ok && !emit(event) {
			return nil
		}
	}
}

func (c *Client) start(ctx context.Context, request *Request, streamed bool) (sglangpb.SglangScheduler_GenerateClient, error) {
	if err := request.validate(); err != nil {
		return nil, err
	}
	message, err := encodeRequest(request, streamed)
	if err != nil {
		return nil, err
	}
	if request.Seed != nil {
		if err := c.requireSeedSupport(ctx); err != nil {
			return nil, err
		}
	}
	call, err := c.stub.Generate(ctx, message, messageLimits()...)
	if err != nil {
		return nil, callError(err)
	}
	return call, nil
}

// requireSeedSupport remembers only a yes, so that a refusal does not outlive the server it was for.
func (c *Client) requireSeedSupport(ctx context.Context) error {
	if c.honoursSeed.Load() {
		return nil
	}
	info, err := c.stub.GetServerInfo(ctx, &sglangpb.GetServerInfoRequest{}, messageLimits()...)
	if err != nil && status.Code(err) != codes.Unimplemented {
		return callError(err)
	}
	for _, extension := range info.GetSchedulerInfo().GetFields()["extensions"].GetListValue().GetValues() {
		if extension.GetStringValue() == seedKey {
			c.honoursSeed.Store(true)
			return nil
		}
	}
	return &UnsupportedError{Option: "Seed", Reason: "it does not list the " + seedKey + " extension"}
}

// newRequestID has a fixed length, so that no id is a prefix of another.
func newRequestID() string {
	var random [16]byte
	rand.Read(random[:])
	return hex.EncodeToString(random[:])
}
