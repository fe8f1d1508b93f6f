package fakeworker

import (
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
)

// lastRuleField is the number of the last field of a rule that the fake follows.
const lastRuleField = 30

// adminService serves the admin RPCs on a worker's script and journal, under the worker's lock.
type adminService struct {
	adminpb.UnimplementedAdminServer
	w *worker
}

func (a adminService) SetScript(_ context.Context, request *adminpb.SetScriptRequest) (*adminpb.SetScriptResponse, error) {
	parsed, err := newScript(request.Rules)
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	a.w.mu.Lock()
	defer a.w.mu.Unlock()
	a.w.script = parsed
	return &adminpb.SetScriptResponse{LastRuleField: lastRuleField}, nil
}

func (a adminService) ReleaseStalls(context.Context, *adminpb.ReleaseStallsRequest) (*adminpb.ReleaseStallsResponse, error) {
	a.w.mu.Lock()
	defer a.w.mu.Unlock()
	reply := &adminpb.ReleaseStallsResponse{}
	for _, open := range a.w.journal.open {
		if open.resume() {
			reply.Released++
		}
	}
	a.w.grantPlaces()
	return reply, nil
}

func (a adminService) ReadJournal(ctx context.Context, least *adminpb.ReadJournalRequest) (*adminpb.ReadJournalResponse, error) {
	for {
		a.w.mu.Lock()
		if a.w.journal.reached(least) {
			defer a.w.mu.Unlock()
			return a.w.journal.snapshot(), nil
		}
		changed := a.w.journal.changed
		a.w.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
			return nil, status.FromContextError(ctx.Err()).Err()
		}
	}
}

func (a adminService) Reset(context.Context, *adminpb.ResetRequest) (*adminpb.ResetResponse, error) {
	a.w.mu.Lock()
	defer a.w.mu.Unlock()
	a.w.journal.abortAll()
	a.w.resume()
	a.w.script, a.w.journal = script{}, journal{changed: a.w.journal.changed}
	return &adminpb.ResetResponse{}, nil
}
