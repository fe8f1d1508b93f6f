package testserver

import (
	"encoding/json"
	"fmt"
	"os"
	"strconv"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/emptypb"
)

// A RecordedCall is one line of a recording. tests/recordings/README.md describes the format.
type RecordedCall struct {
	Case, Method, Status, Details string
	Requests, Replies             [][]byte
}

// A Recording holds what a real engine answered.
type Recording []RecordedCall

// ReadRecording reads the file at path.
func ReadRecording(path string) (Recording, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	lines := strings.Split(strings.TrimSpace(string(text)), "\n")
	var header struct{ Version int }
	if json.Unmarshal([]byte(lines[0]), &header) != nil || header.Version != 1 {
		return nil, fmt.Errorf("%s is not a recording of version 1", path)
	}
	calls := make(Recording, len(lines)-1)
	for i, line := range lines[1:] {
		if err := json.Unmarshal([]byte(line), &calls[i]); err != nil {
			return nil, fmt.Errorf("%s:%d: %w", path, i+2, err)
		}
	}
	return calls, nil
}

// Server returns a server that is not yet listening. It answers a request as the engine answered it
// in the named case, or in one of information.
func (r Recording) Server(name string) *grpc.Server {
	return grpc.NewServer(grpc.WaitForHandlers(true), grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		method, _ := grpc.MethodFromServerStream(stream)
		var request emptypb.Empty
		if err := stream.RecvMsg(&request); err != nil {
			return err
		}
		for _, call := range r {
			inReach := call.Case == name || strings.HasPrefix(call.Case, "info/")
			if inReach && call.Method == method && alike(method, call.Requests[0], request.ProtoReflect().GetUnknown()) {
				return call.play(stream)
			}
		}
		// UNIMPLEMENTED would pass for a client's own refusal. Only the tokenizer is left out.
		if strings.HasSuffix(method, "/GetTokenizer") {
			return status.Error(codes.Unimplemented, "not recorded")
		}
		return status.Error(codes.Unknown, "not recorded")
	}))
}

func (c RecordedCall) play(stream grpc.ServerStream) error {
	for _, data := range c.Replies {
		var reply emptypb.Empty
		reply.ProtoReflect().SetUnknown(data)
		if err := stream.SendMsg(&reply); err != nil {
			return err
		}
	}
	var code codes.Code
	if err := code.UnmarshalJSON([]byte(strconv.Quote(c.Status))); err != nil {
		return err
	}
	return status.Error(code, c.Details)
}

// alike reports whether two requests differ only in their ids, as some revision's stubs read them.
func alike(method string, one, other []byte) bool {
	same := string(one) == string(other)
	serviceName, methodName, _ := strings.Cut(method[1:], "/")
	protoregistry.GlobalFiles.RangeFiles(func(file protoreflect.FileDescriptor) bool {
		for i := range file.Services().Len() {
			service := file.Services().Get(i)
			// Our stubs put a package of their own in front of the service's name.
			if !strings.HasSuffix(string(service.FullName()), "."+serviceName) {
				continue
			}
			if found := service.Methods().ByName(protoreflect.Name(methodName)); found != nil {
				first := withoutID(found.Input(), one)
				same = same || first != nil && proto.Equal(first, withoutID(found.Input(), other))
			}
		}
		return !same
	})
	return same
}

// withoutID returns nil if data is not a message of that kind.
func withoutID(kind protoreflect.MessageDescriptor, data []byte) proto.Message {
	message := dynamicpb.NewMessage(kind)
	if proto.Unmarshal(data, message) != nil {
		return nil
	}
	if id := kind.Fields().ByName("request_id"); id != nil {
		message.Clear(id)
	}
	// A Generate of sglang.api.v1 has its id in a message.
	if id := kind.Fields().ByName("rid"); id != nil && id.Message() != nil {
		message.Clear(id)
	}
	return message
}
