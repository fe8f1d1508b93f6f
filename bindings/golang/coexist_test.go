package golang_test

import (
	"os"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
	"example.com/sglang-scheduler/bindings/golang/gen/handoff"
	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	rc0pb "example.com/sglang-scheduler/bindings/golang/gen/sglang_0_5_3rc0"
	rc2pb "example.com/sglang-scheduler/bindings/golang/gen/sglang_0_5_3rc2"
	oldpb "example.com/sglang-scheduler/bindings/golang/gen/sglang_0_5_6"
	apipb "example.com/sglang-scheduler/bindings/golang/gen/sglang_api_v1"
	smgpb "example.com/sglang-scheduler/bindings/golang/gen/sglang_smg"
	"example.com/sglang-scheduler/bindings/golang/gen/vllm"
	nativepb "example.com/sglang-scheduler/bindings/golang/gen/vllm_native"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// This does what plainly generated stubs do at start-up: it enters the real paths and names in the
// global registries, which panic if our stubs hold any of them.
func init() {
	for _, folder := range []string{"sglang", "sglang_api_v1", "vllm", "vllm_native", "handoff", "admin"} {
		var set descriptorpb.FileDescriptorSet
		check(proto.Unmarshal(must(os.ReadFile("gen/"+folder+"/descriptors.binpb")), &set))
		for _, description := range set.File {
			// The engines share common.proto, which one program can register only once.
			shared := folder != "sglang" && description.GetName() == "common.proto"
			if !shared && !strings.HasPrefix(description.GetName(), "google/protobuf/") {
				register(must(protodesc.NewFile(description, protoregistry.GlobalFiles)))
			}
		}
	}
}

func register(file protoreflect.FileDescriptor) {
	check(protoregistry.GlobalFiles.RegisterFile(file))
	for i := range file.Messages().Len() {
		check(protoregistry.GlobalTypes.RegisterMessage(dynamicpb.NewMessageType(file.Messages().Get(i))))
	}
}

func TestEverySchemaLinksBesideThePlainOnes(t *testing.T) {
	for schema, message := range map[string]proto.Message{
		"sglang": &sglangpb.GenerateRequest{}, "sglang_smg": &smgpb.GenerateRequest{},
		"sglang_0_5_6": &oldpb.GenerateRequest{}, "sglang_0_5_3rc2": &rc2pb.GenerateRequest{},
		"sglang_0_5_3rc0": &rc0pb.GenerateRequest{}, "sglang_api_v1": &apipb.GenerateRequest{},
		"vllm_native": &nativepb.GenerateRequest{},
		"vllm":        &vllmpb.GenerateRequest{}, "handoff": &handoffpb.FetchRequest{}, "admin": &adminpb.Rule{},
	} {
		real, prefixed := strings.CutPrefix(string(proto.MessageName(message)), "schedsdk."+schema+".")
		other, err := protoregistry.GlobalTypes.FindMessageByName(protoreflect.FullName(real))
		if !prefixed || err != nil || other.Descriptor() == message.ProtoReflect().Descriptor() {
			t.Errorf("%s is registered as %s, and the plain copy as %v (%v)", schema, proto.MessageName(message), other, err)
		}
	}
}

func TestAPlainClientCallsOurServerStubs(t *testing.T) {
	conn := testserver.Connect(t, testserver.Serve(t, testserver.Worker{OnGenerate: testserver.Count}.Server()))
	response := plain("GenerateResponse", "")
	// With one sample and no streaming there is one response, as in a unary call.
	check(conn.Invoke(t.Context(), "/sglang.grpc.scheduler.SglangScheduler/Generate",
		plain("GenerateRequest", "sampling_params {n: 1, max_new_tokens: 2}"), response))

	want := plain("GenerateResponse", `complete {
		output_ids: [10, 11], finish_reason: "length", prompt_tokens: 2, completion_tokens: 2, cached_tokens: 1
		output_logprobs {token_ids: [10, 11], token_logprobs: [-1.25, -1.375]}}`)
	if !proto.Equal(response, want) {
		t.Errorf("got %v, want %v", response, want)
	}
}

func TestOurClientCallsAPlainServer(t *testing.T) {
	prompts := make(chan proto.Message, 1)
	generate := func(_ any, stream grpc.ServerStream) error {
		request := plain("GenerateRequest", "")
		if err := stream.RecvMsg(request); err != nil {
			return err
		}
		fields := request.ProtoReflect()
		prompts <- fields.Get(fields.Descriptor().Fields().ByName("tokenized")).Message().Interface()
		return stream.SendMsg(plain("GenerateResponse", "complete {output_ids: [8, 9], completion_tokens: 2}"))
	}
	server := grpc.NewServer()
	server.RegisterService(&grpc.ServiceDesc{
		ServiceName: "sglang.grpc.scheduler.SglangScheduler",
		Streams:     []grpc.StreamDesc{{StreamName: "Generate", ServerStreams: true, Handler: generate}},
	}, nil)

	client := scheduler.NewClient(testserver.Connect(t, testserver.Serve(t, server)))
	result := must(client.Generate(t.Context(), scheduler.Request{InputIDs: []uint32{5, 6}}))
	if prompt := <-prompts; !proto.Equal(prompt, plain("TokenizedInput", "input_ids: [5, 6]")) {
		t.Errorf("the server got %v", prompt)
	}
	if ids := result.Completions[0].TokenIDs; !slices.Equal(ids, []uint32{8, 9}) {
		t.Errorf("the client got %v", ids)
	}
}

// plain makes a message of the unprefixed copy.
func plain(name protoreflect.FullName, text string) proto.Message {
	message := must(protoregistry.GlobalTypes.FindMessageByName("sglang.grpc.scheduler." + name)).New().Interface()
	check(prototext.Unmarshal([]byte(text), message))
	return message
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
