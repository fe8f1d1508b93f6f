// Package admin controls a running sglang-ref-server that was started with --enable-admin: it
// pauses the worker, changes its weights, scripts replies and faults, and reads the journal of calls.
// For tests, package schedulertest starts such a server and wraps this client.
package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
	"example.com/sglang-scheduler/bindings/golang/internal/apikey"
	"example.com/sglang-scheduler/bindings/golang/internal/dial"
)

// ErrDisabled matches the error of any call to a server that does not serve the admin service.
var ErrDisabled = errors.New("the server has no admin service: start sglang-ref-server with --enable-admin")

// A Client controls one worker. It is safe for concurrent use, and status.Code works on its errors.
type Client struct {
	stub adminpb.AdminClient
	// ownedConn is nil if the connection is the caller's.
	ownedConn io.Closer
}

// WithAPIKey is an option of [Dial], or of a connection for [NewClient], that sends key with every call.
func WithAPIKey(key string) grpc.DialOption {
	return grpc.WithPerRPCCredentials(apikey.Credentials(key))
}

// Dial returns a client for the worker at "host:port" or "grpc://host:port". It connects on first
// use, in plaintext unless options say otherwise.
func Dial(target string, options ...grpc.DialOption) (*Client, error) {
	conn, err := dial.Worker(target, options)
	if err != nil {
		return nil, fmt.Errorf("admin: target %q: %w", target, err)
	}
	return &Client{stub: adminpb.NewAdminClient(conn), ownedConn: conn}, nil
}

// NewClient returns a client that uses conn, which remains the caller's to close. A rule that drops
// a connection ends this client's calls too if they share it.
func NewClient(conn grpc.ClientConnInterface) *Client {
	return &Client{stub: adminpb.NewAdminClient(conn)}
}

// Close closes the connection that [Dial] made. It does nothing to a client from [NewClient].
func (c *Client) Close() error {
	if c.ownedConn == nil {
		return nil
	}
	return c.ownedConn.Close()
}

// Script replaces the rules, and starts their counts again. Calls under way keep their rule. A bad
// rule is INVALID_ARGUMENT, and changes nothing. A field that the server is too old for is
// FAILED_PRECONDITION, and leaves the script empty.
func (c *Client) Script(ctx context.Context, rules ...Rule) error {
	request := &adminpb.SetScriptRequest{}
	for i, rule := range rules {
		message, err := rule.encode()
		if err != nil {
			return explain(status.Errorf(codes.InvalidArgument, "rules[%d]: %v", i, err))
		}
		request.Rules = append(request.Rules, message)
	}
	reply, err := c.stub.SetScript(ctx, request)
	if err != nil {
		return explain(err)
	}
	for i, message := range request.Rules {
		if field := ignoredField(message, reply); field != "" {
			// Without that field the rule means something else, so it must not stay in force.
			if _, err := c.stub.SetScript(ctx, &adminpb.SetScriptRequest{}); err != nil {
				return explain(err)
			}
			return explain(status.Errorf(codes.FailedPrecondition,
				"rules[%d]: %s needs a newer sglang-ref-server. The script is now empty", i, field))
		}
	}
	return nil
}

// ignoredField names a field of the rule that the server does not know, if there is one.
func ignoredField(rule *adminpb.Rule, reply *adminpb.SetScriptResponse) string {
	const firstReleasesLastField = 22
	last, message := cmp.Or(reply.LastRuleField, firstReleasesLastField), rule.ProtoReflect()
	fields := message.Descriptor().Fields()
	for i := range fields.Len() {
		if field := fields.Get(i); uint32(field.Number()) > last && message.Has(field) {
			return string(field.Name())
		}
	}
	return ""
}

// ReleaseStalls lets the calls that are stalled now go on, and returns their number.
func (c *Client) ReleaseStalls(ctx context.Context) (int, error) {
	reply, err := c.stub.ReleaseStalls(ctx, &adminpb.ReleaseStallsRequest{})
	return int(reply.GetReleased()), explain(err)
}

// Reset aborts every call, and empties the script, the journal and the prefix cache.
func (c *Client) Reset(ctx context.Context) error {
	_, err := c.stub.Reset(ctx, &adminpb.ResetRequest{})
	return explain(err)
}

// Journal returns the latest calls, in order of arrival.
func (c *Client) Journal(ctx context.Context) (Journal, error) { return c.WaitFor(ctx, Counts{}) }

// WaitFor returns the journal once each of its counts is at least that in least, or fails when ctx
// ends.
func (c *Client) WaitFor(ctx context.Context, least Counts) (Journal, error) {
	var e encoder
	request := &adminpb.ReadJournalRequest{
		Arrived: e.count("Arrived", least.Arrived),
		Ended:   e.count("Ended", least.Ended),
		Stalled: e.count("Stalled", least.Stalled),
	}
	if e.err != nil {
		return nil, explain(status.Error(codes.InvalidArgument, e.err.Error()))
	}
	// The server bounds the journal, but well above gRPC's default of 4 MiB.
	reply, err := c.stub.ReadJournal(ctx, request, grpc.MaxCallRecvMsgSize(math.MaxInt32))
	return decodeJournal(reply), explain(err)
}

func explain(err error) error {
	switch status.Code(err) {
	case codes.OK:
		return nil
	case codes.Unimplemented:
		return fmt.Errorf("admin: %w (%w)", ErrDisabled, err)
	}
	return fmt.Errorf("admin: %w", err)
}
