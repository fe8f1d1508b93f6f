package scheduler_test

import (
	"cmp"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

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

// wantRequests compares the calls of one request, which arrive in any order. Each has the request's own
// id unless it names another, in which "ID" stands for that one.
func wantRequests(t *testing.T, requests [][]byte, wanted []proto.Message) {
	t.Helper()
	if len(requests) != len(wanted) {
		t.Fatalf("%d requests arrived, want %d", len(requests), len(wanted))
	}
	if len(wanted) == 0 {
		return
	}
	var got []proto.Message
	for _, wire := range requests {
		got = append(got, wanted[0].ProtoReflect().New().Interface())
		check(t, proto.Unmarshal(wire, got[len(got)-1]))
	}
	own := idOf(slices.MinFunc(got, func(a, b proto.Message) int { return len(idOf(a)) - len(idOf(b)) }))
	equal(t, "has an id", own != "", true)
	for _, want := range wanted {
		setID(want, strings.Replace(cmp.Or(idOf(want), "ID"), "ID", own, 1))
		i := slices.IndexFunc(got, func(request proto.Message) bool { return proto.Equal(request, want) })
		if i < 0 {
			t.Fatalf("got  %v\nwant %v", got, want)
		}
		got = slices.Delete(got, i, i+1)
	}
}

func idOf(request proto.Message) string {
	if api, ok := request.(*apipb.GenerateRequest); ok {
		return api.Rid.GetOne()
	}
	return request.(interface{ GetRequestId() string }).GetRequestId()
}

func setID(request proto.Message, id string) {
	if api, ok := request.(*apipb.GenerateRequest); ok {
		api.Rid = &apipb.StringOrList{Value: &apipb.StringOrList_One{One: id}}
		return
	}
	message := request.ProtoReflect()
	message.Set(message.Descriptor().Fields().ByName("request_id"), protoreflect.ValueOfString(id))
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
