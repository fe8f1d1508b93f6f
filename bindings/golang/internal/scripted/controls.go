package scripted

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
)

// controls is the admin service.
type controls struct {
	adminpb.UnimplementedAdminServer
	w *worker
}

func (c controls) SetScript(_ context.Context, request *adminpb.SetScriptRequest) (*adminpb.SetScriptResponse, error) {
	parsed, err := newScript(request.Rules)
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	c.w.mu.Lock()
	defer c.w.mu.Unlock()
	c.w.script = parsed
	return &adminpb.SetScriptResponse{}, nil
}

func (c controls) ReleaseStalls(context.Context, *adminpb.ReleaseStallsRequest) (*adminpb.ReleaseStallsResponse, error) {
	c.w.mu.Lock()
	defer c.w.mu.Unlock()
	reply := &adminpb.ReleaseStallsResponse{}
	for _, open := range c.w.journal.open {
		if open.resume() {
			reply.Released++
		}
	}
	return reply, nil
}

func (c controls) ReadJournal(ctx context.Context, least *adminpb.ReadJournalRequest) (*adminpb.ReadJournalResponse, error) {
	for {
		c.w.mu.Lock()
		if c.w.journal.reached(least) {
			defer c.w.mu.Unlock()
			return c.w.journal.snapshot(), nil
		}
		changed := c.w.journal.changed
		c.w.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, status.FromContextError(ctx.Err()).Err()
		}
	}
}

func (c controls) Reset(context.Context, *adminpb.ResetRequest) (*adminpb.ResetResponse, error) {
	c.w.mu.Lock()
	defer c.w.mu.Unlock()
	for _, open := range c.w.journal.open {
		open.abort()
	}
	c.w.script, c.w.journal = script{}, journal{changed: c.w.journal.changed}
	return &adminpb.ResetResponse{}, nil
}
