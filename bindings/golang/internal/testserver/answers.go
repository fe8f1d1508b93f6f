package testserver

import (
	"path"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"
)

// An Answer is what a server does with a call: it sends Replies, then ends with Status.
type Answer struct {
	// Requests, if set, receives each request in its wire format.
	Requests chan<- []byte
	Replies  []proto.Message
	Status   error
	// Choose, if set, gives the replies and the status for each request instead.
	Choose func(request []byte) Answer
}

// Answers serves RPCs of any shape, by method name. Every other one is UNIMPLEMENTED.
type Answers map[string]Answer

// Server returns a server for a that is not yet listening.
func (a Answers) Server() *grpc.Server {
	return grpc.NewServer(grpc.WaitForHandlers(true), grpc.UnknownServiceHandler(a.answer))
}

func (a Answers) answer(_ any, stream grpc.ServerStream) error {
	method, _ := grpc.MethodFromServerStream(stream)
	answer, ok := a[path.Base(method)]
	if !ok {
		return status.Error(codes.Unimplemented, method)
	}
	var request emptypb.Empty
	if err := stream.RecvMsg(&request); err != nil {
		return err
	}
	if answer.Requests != nil {
		answer.Requests <- request.ProtoReflect().GetUnknown()
	}
	if answer.Choose != nil {
		answer = answer.Choose(request.ProtoReflect().GetUnknown())
	}
	for _, reply := range answer.Replies {
		if err := stream.SendMsg(reply); err != nil {
			return err
		}
	}
	return answer.Status
}
