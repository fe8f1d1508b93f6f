// Package realnames serves gRPC reflection for a schema that is not in the global registry under
// its real names.
package realnames

import (
	"fmt"

	"google.golang.org/grpc/reflection"
	v1 "google.golang.org/grpc/reflection/grpc_reflection_v1"
	v1alpha "google.golang.org/grpc/reflection/grpc_reflection_v1alpha"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
)

// RegisterReflection serves both versions of reflection, answering from the serialised
// FileDescriptorSet first and the global registry second. The set is generated, so a bad one panics.
func RegisterReflection(server reflection.GRPCServer, descriptors []byte) {
	files, err := parse(descriptors)
	if err != nil {
		panic(fmt.Errorf("the embedded descriptors are damaged: %w", err))
	}
	options := reflection.ServerOptions{Services: server, DescriptorResolver: resolver{files}}
	v1.RegisterServerReflectionServer(server, reflection.NewServerV1(options))
	v1alpha.RegisterServerReflectionServer(server, reflection.NewServer(options))
}

func parse(descriptors []byte) (*protoregistry.Files, error) {
	var set descriptorpb.FileDescriptorSet
	if err := proto.Unmarshal(descriptors, &set); err != nil {
		return nil, err
	}
	return protodesc.NewFiles(&set)
}

// A resolver looks in its own files first, and then in the global registry.
type resolver struct{ files *protoregistry.Files }

func (r resolver) FindFileByPath(path string) (protoreflect.FileDescriptor, error) {
	if file, err := r.files.FindFileByPath(path); err == nil {
		return file, nil
	}
	return protoregistry.GlobalFiles.FindFileByPath(path)
}

func (r resolver) FindDescriptorByName(name protoreflect.FullName) (protoreflect.Descriptor, error) {
	if descriptor, err := r.files.FindDescriptorByName(name); err == nil {
		return descriptor, nil
	}
	return protoregistry.GlobalFiles.FindDescriptorByName(name)
}
