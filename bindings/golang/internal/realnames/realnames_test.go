package realnames_test

import (
	"testing"

	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	v1 "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/descriptorpb"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
)

func TestReflectionDescribesEveryServiceByItsRealName(t *testing.T) {
	server := testserver.Worker{}.Server()
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	sglangpb.RegisterReflection(server)
	conn := testserver.Connect(t, testserver.Serve(t, server))

	// The two versions share their messages' layout.
	for _, version := range []string{"v1", "v1alpha"} {
		method := "/grpc.reflection." + version + ".ServerReflection/ServerReflectionInfo"
		stream, err := conn.NewStream(t.Context(), &v1.ServerReflection_ServiceDesc.Streams[0], method)
		if err != nil {
			t.Fatal(err)
		}
		for symbol, want := range map[string]string{
			"sglang.grpc.scheduler.SglangScheduler": "sglang.grpc.scheduler",
			"smg.grpc.common.KvEventBatch":          "smg.grpc.common",
			"grpc.health.v1.Health":                 "grpc.health.v1",
		} {
			query := &v1.ServerReflectionRequest_FileContainingSymbol{FileContainingSymbol: symbol}
			if err := stream.SendMsg(&v1.ServerReflectionRequest{MessageRequest: query}); err != nil {
				t.Fatal(err)
			}
			var response v1.ServerReflectionResponse
			if err := stream.RecvMsg(&response); err != nil {
				t.Fatal(err)
			}
			files := response.GetFileDescriptorResponse().GetFileDescriptorProto()
			if len(files) == 0 {
				t.Fatalf("%s, %s: %v", version, symbol, response.GetErrorResponse())
			}
			var file descriptorpb.FileDescriptorProto
			if err := proto.Unmarshal(files[0], &file); err != nil || file.GetPackage() != want {
				t.Errorf("%s, %s: package %q, error %v", version, symbol, file.GetPackage(), err)
			}
		}
	}
}
