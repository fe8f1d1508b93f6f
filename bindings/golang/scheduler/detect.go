package scheduler

import (
	"cmp"
	"context"
	"io"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/known/emptypb"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/dialect"
)

// The engines serve only v1alpha, whose messages are v1's under a deprecated name.
const reflectionMethod = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"

// Protocol returns the protocol in use. Unless [WithProtocol] named one, the first call of any
// method finds it out, with requests that change nothing on the server. The answer is kept for the
// client's life, and a failure is not.
func (c *Client) Protocol(ctx context.Context) (Protocol, error) {
	l, err := c.link(ctx)
	if err != nil {
		return "", err
	}
	return l.protocol(), nil
}

// link detects the protocol if it is not yet known. It pauses between tries without the lock, so that
// callers of a dead server do not queue for each other's retries.
func (c *Client) link(ctx context.Context) (*link, error) {
	for retries := 0; ; retries++ {
		l, err := c.tryLink(ctx)
		if status.Code(err) != codes.Unavailable {
			return l, err
		}
		if err := pauseBeforeRetry(ctx, err, retries, c.maxRetries); err != nil {
			return nil, err
		}
	}
}

// tryLink lets one caller at a time ask, under its own context. If that one gives up, the next asks.
func (c *Client) tryLink(ctx context.Context) (*link, error) {
	if l := c.linked.Load(); l != nil {
		return l, nil
	}
	select {
	case c.detecting <- struct{}{}:
		defer func() { <-c.detecting }()
	case <-ctx.Done():
		return nil, contextError(ctx)
	}
	if l := c.linked.Load(); l != nil {
		return l, nil
	}
	protocol := c.named
	var err error
	if protocol == "" {
		if protocol, err = detect(ctx, c.conn); err != nil {
			return nil, err
		}
	}
	// A server that answers no probe is taken for a partial mock.
	found, codec, err := lookUp(cmp.Or(protocol, SGLang))
	if err != nil {
		return nil, err
	}
	c.linked.Store(&link{Dialect: found, codec: codec, conn: c.conn, maxRetries: c.maxRetries, isGuess: protocol == ""})
	return c.linked.Load(), nil
}

// detect returns no protocol if the server answers no probe.
func detect(ctx context.Context, conn grpc.ClientConnInterface) (Protocol, error) {
	protocol, err := reflectOn(ctx, conn)
	switch {
	case protocol != "":
		return protocol, nil
	case notReached(err):
		return "", callError(ctx, err)
	}
	return probe(ctx, conn)
}

// notReached reports a failure that says nothing about the server's schema, so that no guess may be
// built on it.
func notReached(err error) bool {
	return slices.Contains(
		[]codes.Code{codes.Unavailable, codes.Canceled, codes.DeadlineExceeded, codes.ResourceExhausted}, status.Code(err))
}

// reflectOn returns no protocol if the server does not describe a service that we know.
func reflectOn(ctx context.Context, conn grpc.ClientConnInterface) (Protocol, error) {
	reply, err := askReflection(ctx, conn, &reflectionpb.ServerReflectionRequest{
		MessageRequest: &reflectionpb.ServerReflectionRequest_ListServices{},
	})
	lists := func(name string) bool {
		return slices.ContainsFunc(reply.GetListServicesResponse().GetService(),
			func(service *reflectionpb.ServiceResponse) bool { return service.Name == name })
	}
	if !lists(dialect.SGLangService) {
		switch {
		case lists(dialect.VLLMService):
			return VLLM, nil
		case lists(dialect.SGLangAPIService):
			return SGLangAPIV1, nil
		case lists(dialect.VLLMInferenceService):
			return VLLMNative, nil
		}
		return "", err
	}
	reply, err = askReflection(ctx, conn, &reflectionpb.ServerReflectionRequest{
		MessageRequest: &reflectionpb.ServerReflectionRequest_FileContainingSymbol{FileContainingSymbol: dialect.SGLangService},
	})
	for _, data := range reply.GetFileDescriptorResponse().GetFileDescriptorProto() {
		var file descriptorpb.FileDescriptorProto
		if proto.Unmarshal(data, &file) == nil && fieldName(&file, "GenerateStreamChunk", 1) != "" {
			return revisionOf(&file), nil
		}
	}
	return "", err
}

func askReflection(
	ctx context.Context, conn grpc.ClientConnInterface, request *reflectionpb.ServerReflectionRequest,
) (*reflectionpb.ServerReflectionResponse, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	call, err := open(ctx, conn, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, reflectionMethod, request)
	if err != nil {
		return nil, err
	}
	reply := &reflectionpb.ServerReflectionResponse{}
	if err := call.RecvMsg(reply); err != nil && err != io.EOF {
		return nil, err
	}
	return reply, nil
}

// revisionOf tells revisions apart by the fields that each break changed.
func revisionOf(file *descriptorpb.FileDescriptorProto) Protocol {
	switch {
	case fieldName(file, "GenerateStreamChunk", 1) == "token_id":
		return SGLang053RC0
	case fieldName(file, "SamplingParams", 17) == "lora_path":
		return SGLang053RC2
	case fieldName(file, "MultimodalInputs", 4) == "processed_features":
		return SGLang056
	case fieldName(file, "EmbedResponse", 2) != "" && fieldName(file, "EmbedResponse", 5) != "":
		return SGLang
	}
	return SGLangSMG
}

func fieldName(file *descriptorpb.FileDescriptorProto, message string, number int32) string {
	for _, each := range file.MessageType {
		for _, field := range each.Field {
			if each.GetName() == message && field.GetNumber() == number {
				return field.GetName()
			}
		}
	}
	return ""
}

const whatWasTried = "the protocol is a guess, since the server answered neither reflection nor GetModelInfo of " +
	dialect.SGLangService + ", " + dialect.VLLMService + ", " + dialect.SGLangAPIService + " or " + dialect.VLLMControlService +
	", and has no " + dialect.VLLMInferenceService + "; check the address, or use WithProtocol"

// probe uses only RPCs that read, and a request with no prompt. HealthCheck would run the model.
func probe(ctx context.Context, conn grpc.ClientConnInterface) (Protocol, error) {
	var failure error
	ask := func(service, method string, reply proto.Message) codes.Code {
		if failure != nil {
			return status.Code(failure)
		}
		err := conn.Invoke(ctx, "/"+service+"/"+method, &emptypb.Empty{}, reply, callOptions()...)
		if code := status.Code(err); notReached(err) || code == codes.Unauthenticated || code == codes.PermissionDenied {
			failure = callError(ctx, err)
		}
		return status.Code(err)
	}
	answers := func(service, method string, reply proto.Message) bool { return ask(service, method, reply) == codes.OK }
	protocol := SGLang
	var info sglangpb.GetServerInfoResponse
	switch {
	case !answers(dialect.SGLangService, "GetModelInfo", &emptypb.Empty{}):
		switch {
		case answers(dialect.VLLMService, "GetModelInfo", &emptypb.Empty{}):
			protocol = VLLM
		case answers(dialect.SGLangAPIService, "GetModelInfo", &emptypb.Empty{}):
			protocol = SGLangAPIV1
		case answers(dialect.VLLMControlService, "GetModelInfo", &emptypb.Empty{}):
			protocol = VLLMNative
		case ask(dialect.VLLMInferenceService, "GenerateStream", &emptypb.Empty{}) == codes.InvalidArgument:
			protocol = VLLMNative // A front end without an engine of its own has no Control.
		default:
			protocol = ""
		}
	case !answers(dialect.SGLangService, "GetServerInfo", &info):
	case info.SchedulerInfo.GetFields()["extensions"] != nil:
	case info.MaxTotalNumTokens > 0: // The field came with smg-grpc-proto 0.4.4.
		protocol = SGLangSMG
	default:
		protocol = SGLang056
	}
	return protocol, failure
}
