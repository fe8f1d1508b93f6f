package scheduler_test

import (
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	rc0pb "example.com/sglang-scheduler/bindings/golang/gen/sglang_0_5_3rc0"
	rc2pb "example.com/sglang-scheduler/bindings/golang/gen/sglang_0_5_3rc2"
	oldpb "example.com/sglang-scheduler/bindings/golang/gen/sglang_0_5_6"
	apipb "example.com/sglang-scheduler/bindings/golang/gen/sglang_api_v1"
	smgpb "example.com/sglang-scheduler/bindings/golang/gen/sglang_smg"
	"example.com/sglang-scheduler/bindings/golang/gen/vllm"
	nativepb "example.com/sglang-scheduler/bindings/golang/gen/vllm_native"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// Each request is read with its own revision's schema, so a field that the revision lacks is seen.
var schemas = map[scheduler.Protocol]struct{ request, reply, info, model proto.Message }{
	scheduler.SGLang:       {&sglangpb.GenerateRequest{}, &sglangpb.GenerateResponse{}, &sglangpb.GetServerInfoResponse{}, &sglangpb.GetModelInfoResponse{}},
	scheduler.SGLangSMG:    {&smgpb.GenerateRequest{}, &smgpb.GenerateResponse{}, &smgpb.GetServerInfoResponse{}, &smgpb.GetModelInfoResponse{}},
	scheduler.SGLang056:    {&oldpb.GenerateRequest{}, &oldpb.GenerateResponse{}, &oldpb.GetServerInfoResponse{}, &oldpb.GetModelInfoResponse{}},
	scheduler.SGLang053RC2: {&rc2pb.GenerateRequest{}, &sglangpb.GenerateResponse{}, nil, nil},
	scheduler.SGLang053RC0: {&rc0pb.GenerateRequest{}, &rc0pb.GenerateResponse{}, nil, nil},
	scheduler.VLLM:         {&vllmpb.GenerateRequest{}, &vllmpb.GenerateResponse{}, &vllmpb.GetServerInfoResponse{}, &vllmpb.GetModelInfoResponse{}},
	scheduler.SGLangAPIV1:  {&apipb.GenerateRequest{}, &apipb.GenerateStreamItem{}, &apipb.GetServerInfoResponse{}, &apipb.GetModelInfoResponse{}},
	scheduler.VLLMNative:   {&nativepb.GenerateRequest{}, &nativepb.GenerateResponse{}, &nativepb.ServerInfo{}, &nativepb.ModelInfo{}},
}

// wantRequests is wantRequest for calls that arrive in any order.
func wantRequests(t *testing.T, requests [][]byte, wanted []proto.Message) {
	t.Helper()
	if len(requests) != len(wanted) {
		t.Fatalf("%d requests arrived, want %d", len(requests), len(wanted))
	}
	for _, want := range wanted {
		i := max(0, slices.IndexFunc(requests, func(wire []byte) bool { return proto.Equal(received(t, wire, want), want) }))
		wantRequest(t, requests[i], want)
		requests = slices.Delete(requests, i, i+1)
	}
}

// A barrier holds calls until a number of them have arrived. It gives up on a client that makes fewer.
type barrier struct {
	missing atomic.Int32
	open    chan struct{}
}

func newBarrier(calls int) *barrier {
	b := &barrier{open: make(chan struct{})}
	b.missing.Store(int32(max(calls, 1)))
	return b
}

func (b *barrier) wait() {
	if b.missing.Add(-1) == 0 {
		close(b.open)
	}
	select {
	case <-b.open:
	case <-time.After(time.Minute):
	}
}
