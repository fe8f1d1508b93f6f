package scheduler_test

import (
	"context"
	"errors"
	"os"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/descriptorpb"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/realnames"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

const sglangService, vllmService = "sglang.grpc.scheduler.SglangScheduler", "vllm.grpc.engine.VllmEngine"

// describing returns a client for a server that has only reflection, of the schema in folder. The
// field named old, if any, is shown as new.
func describing(t *testing.T, service, folder, old, new string) *scheduler.Client {
	data, err := os.ReadFile(path.Join("../gen", folder, "descriptors.binpb"))
	check(t, err)
	var set descriptorpb.FileDescriptorSet
	check(t, proto.Unmarshal(data, &set))
	for _, message := range set.File[len(set.File)-1].MessageType {
		for _, field := range message.Field {
			if message.GetName()+"."+field.GetName() == old {
				field.Name = &new
			}
		}
	}
	data, err = proto.Marshal(&set)
	check(t, err)
	server := grpc.NewServer()
	server.RegisterService(&grpc.ServiceDesc{ServiceName: service}, nil)
	realnames.RegisterReflection(server, data)
	return detecting(t, server)
}

func detecting(t *testing.T, server *grpc.Server) *scheduler.Client {
	return scheduler.NewClient(testserver.Connect(t, testserver.Serve(t, server)), scheduler.WithMaxRetries(0))
}

// answering returns a server that passes each call's path to answer. A nil reply is UNIMPLEMENTED.
func answering(answer func(ctx context.Context, path string) (proto.Message, error)) *grpc.Server {
	return grpc.NewServer(grpc.WaitForHandlers(true), grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		method, _ := grpc.MethodFromServerStream(stream)
		reply, err := answer(stream.Context(), method[1:])
		switch {
		case err != nil:
			return err
		case reply == nil:
			return status.Error(codes.Unimplemented, method)
		}
		return stream.SendMsg(reply)
	}))
}

func asVLLM(path string) (proto.Message, error) {
	if path == vllmService+"/GetModelInfo" {
		return &sglangpb.HealthCheckRequest{}, nil
	}
	return nil, nil
}

func wantProtocol(t *testing.T, client *scheduler.Client, want scheduler.Protocol) {
	t.Helper()
	got, err := client.Protocol(t.Context())
	equal(t, "error", err, nil)
	equal(t, "protocol", got, want)
}

func TestReflectionTellsEveryRevision(t *testing.T) {
	for folder, want := range map[string]scheduler.Protocol{
		"sglang": scheduler.SGLang, "sglang_smg": scheduler.SGLangSMG,
		"sglang_0_5_6": scheduler.SGLang056, "sglang_0_5_3rc2": scheduler.SGLang053RC2,
		"sglang_0_5_3rc0": scheduler.SGLang053RC0,
	} {
		wantProtocol(t, describing(t, sglangService, folder, "", ""), want)
	}
	wantProtocol(t, describing(t, vllmService, "vllm", "", ""), scheduler.VLLM)
	wantProtocol(t, describing(t, "sglang.api.v1.SglangService", "sglang_api_v1", "", ""), scheduler.SGLangAPIV1)
	wantProtocol(t, describing(t, "vllm.Inference", "vllm_native", "", ""), scheduler.VLLMNative)
}

func TestRC0IsKnownByItsChunks(t *testing.T) {
	client := describing(t, sglangService, "sglang_0_5_3rc2", "GenerateStreamChunk.token_ids", "token_id")
	wantProtocol(t, client, scheduler.SGLang053RC0)
}

func TestVLLMWithoutControlIsKnownByItsRefusalOfAnEmptyRequest(t *testing.T) {
	wantProtocol(t, detecting(t, answering(func(_ context.Context, path string) (proto.Message, error) {
		if path == "vllm.Inference/GenerateStream" {
			return nil, status.Error(codes.InvalidArgument, "prompt is required")
		}
		return nil, nil
	})), scheduler.VLLMNative)
}

func TestOnlyAGuessedProtocolsMissingRPCSaysWhatWasTried(t *testing.T) {
	conn := testserver.Connect(t, testserver.Serve(t, testserver.Answers{}.Server()))
	for _, named := range []scheduler.Protocol{"", scheduler.SGLang} {
		_, err := scheduler.NewClient(conn, scheduler.WithProtocol(named)).Generate(t.Context(), scheduler.Request{InputIDs: prompt})
		wantUnsupported(t, err, "Generate", scheduler.SGLang)
		for _, tried := range []string{"reflection", vllmService, "sglang.api.v1.SglangService", "vllm.Control", "vllm.Inference"} {
			equal(t, err.Error()+" names "+tried, strings.Contains(err.Error(), tried), named == "")
		}
	}
}

func TestWithoutReflectionOnlyReadingRPCsDecide(t *testing.T) {
	const model, info = sglangService + "/GetModelInfo", sglangService + "/GetServerInfo"
	empty := &sglangpb.GetServerInfoResponse{}
	ours, _ := testserver.Extensions()()
	for name, test := range map[string]struct {
		replies map[string]proto.Message
		want    scheduler.Protocol
	}{
		"a Generate-only mock":   {nil, scheduler.SGLang},
		"a mock with model info": {map[string]proto.Message{model: empty}, scheduler.SGLang},
		"extensions":             {map[string]proto.Message{model: empty, info: ours}, scheduler.SGLang},
		"a pool size":            {map[string]proto.Message{model: empty, info: &sglangpb.GetServerInfoResponse{MaxTotalNumTokens: 9}}, scheduler.SGLangSMG},
		"no pool size":           {map[string]proto.Message{model: empty, info: empty}, scheduler.SGLang056},
		"the other service":      {map[string]proto.Message{vllmService + "/GetModelInfo": empty}, scheduler.VLLM},
		"SGLang's own service":   {map[string]proto.Message{"sglang.api.v1.SglangService/GetModelInfo": empty}, scheduler.SGLangAPIV1},
		"vLLM's own service":     {map[string]proto.Message{"vllm.Control/GetModelInfo": empty}, scheduler.VLLMNative},
	} {
		t.Run(name, func(t *testing.T) {
			wantProtocol(t, detecting(t, answering(func(_ context.Context, method string) (proto.Message, error) {
				isLastResort := test.replies == nil && method == "vllm.Inference/GenerateStream"
				if !isLastResort && !slices.Contains([]string{"ServerReflectionInfo", "GetModelInfo", "GetServerInfo"}, path.Base(method)) {
					t.Errorf("detection called %s", method)
				}
				return test.replies[method], nil
			})), test.want)
		})
	}
}

func TestConcurrentFirstCallsDetectOnce(t *testing.T) {
	var calls atomic.Int32
	client := detecting(t, answering(func(_ context.Context, path string) (proto.Message, error) {
		calls.Add(1)
		return asVLLM(path)
	}))
	var callers sync.WaitGroup
	for range 16 {
		callers.Go(func() { wantProtocol(t, client, scheduler.VLLM) })
	}
	callers.Wait()
	equal(t, "reflection and two probes", calls.Load(), 3)
}

func TestACancelledCallerHoldsUpNobody(t *testing.T) {
	var calls atomic.Int32
	stuck := make(chan struct{})
	client := detecting(t, answering(func(ctx context.Context, path string) (proto.Message, error) {
		if calls.Add(1) == 1 {
			close(stuck)
			<-ctx.Done()
		}
		return asVLLM(path)
	}))
	wantCancelled := func(ctx context.Context) {
		_, err := client.Protocol(ctx)
		equal(t, "cancelled", errors.Is(err, context.Canceled), true)
	}
	var callers sync.WaitGroup
	first, cancelFirst := context.WithCancel(t.Context())
	callers.Go(func() { wantCancelled(first) })
	await(t, stuck)
	callers.Go(func() { wantProtocol(t, client, scheduler.VLLM) })

	impatient, cancel := context.WithCancel(t.Context())
	cancel()
	wantCancelled(impatient)
	cancelFirst()
	callers.Wait()
}

func TestAFailedDetectionIsNotKept(t *testing.T) {
	for _, code := range []codes.Code{codes.Unavailable, codes.Unauthenticated} {
		var up atomic.Bool
		client := detecting(t, answering(func(_ context.Context, path string) (proto.Message, error) {
			if !up.Load() {
				return nil, status.Error(code, "not now")
			}
			return asVLLM(path)
		}))
		_, err := client.Protocol(t.Context())
		equal(t, "code", as[*scheduler.ServerError](t, err).Code, code)
		up.Store(true)
		wantProtocol(t, client, scheduler.VLLM)
	}
}

func TestWaitUntilReadyOutlastsAFailingDetection(t *testing.T) {
	var calls atomic.Int32
	client := detecting(t, answering(func(_ context.Context, path string) (proto.Message, error) {
		switch {
		case calls.Add(1) == 1:
			return nil, status.Error(codes.Unavailable, "loading")
		case path == vllmService+"/HealthCheck":
			return &sglangpb.HealthCheckResponse{Healthy: true}, nil
		}
		return asVLLM(path)
	}))
	equal(t, "error", client.WaitUntilReady(t.Context()), nil)
}

func TestANamedProtocolIsCheckedAndNotDetected(t *testing.T) {
	conn := testserver.Connect(t, testserver.Serve(t, answering(func(_ context.Context, path string) (proto.Message, error) {
		t.Errorf("the client called %s", path)
		return nil, nil
	})))
	wantProtocol(t, scheduler.NewClient(conn, scheduler.WithProtocol(scheduler.SGLang056)), scheduler.SGLang056)

	_, dialErr := scheduler.Dial(target, scheduler.WithProtocol("tgi"))
	_, callErr := scheduler.NewClient(conn, scheduler.WithProtocol("tgi")).Health(t.Context())
	for _, err := range []error{dialErr, callErr} {
		equal(t, "refused", errors.Is(err, scheduler.ErrInvalidRequest) && strings.Contains(err.Error(), `vllm, got "tgi"`), true)
	}
}
