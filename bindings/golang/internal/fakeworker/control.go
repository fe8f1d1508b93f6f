package fakeworker

import (
	"context"
	"path"
	"slices"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
)

// Pause treats "retract" as "in_place", since the fake has no KV.
func (a adminService) Pause(_ context.Context, request *adminpb.PauseRequest) (*adminpb.PauseResponse, error) {
	if modes := []string{"abort", "retract", "in_place"}; !slices.Contains(modes, request.Mode) {
		return nil, status.Errorf(codes.InvalidArgument, "mode must be one of %s, got %q", strings.Join(modes, ", "), request.Mode)
	}
	a.w.mu.Lock()
	defer a.w.mu.Unlock()
	if request.Mode == "abort" {
		a.w.journal.abortAll()
	}
	if a.w.resumed == nil {
		a.w.resumed = make(chan struct{})
	}
	return &adminpb.PauseResponse{}, nil
}

func (a adminService) Resume(context.Context, *adminpb.ResumeRequest) (*adminpb.ResumeResponse, error) {
	a.w.mu.Lock()
	defer a.w.mu.Unlock()
	a.w.resume()
	return &adminpb.ResumeResponse{}, nil
}

func (a adminService) AbortAll(context.Context, *adminpb.AbortAllRequest) (*adminpb.AbortAllResponse, error) {
	a.w.mu.Lock()
	defer a.w.mu.Unlock()
	a.w.journal.abortAll()
	return &adminpb.AbortAllResponse{}, nil
}

func (w *worker) resume() {
	if w.resumed != nil {
		close(w.resumed)
		w.resumed = nil
		w.grantPlaces()
	}
}

// refuseWeightCalls names the admin calls that the fake lacks. A client would take UNIMPLEMENTED to
// mean that there is no admin service.
func refuseWeightCalls(ctx context.Context, request any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	reply, err := handle(ctx, request)
	if _, isAdmin := info.Server.(adminService); isAdmin && status.Code(err) == codes.Unimplemented {
		return nil, status.Error(codes.FailedPrecondition, path.Base(info.FullMethod)+needsModel)
	}
	return reply, err
}
