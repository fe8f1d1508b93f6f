package scheduler_test

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"reflect"
	"testing"

	"go.uber.org/goleak"
	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// The examples' worker, and a client for it.
var (
	target string
	client *scheduler.Client
)

var prompt = []uint32{15496, 995}

func TestMain(m *testing.M) {
	server := exampleServer()
	target = testserver.Listen(server)
	var err error
	if client, err = scheduler.Dial(target); err != nil {
		panic(err)
	}
	code := m.Run()
	client.Close()
	server.Stop()
	if err := goleak.Find(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		code = 1
	}
	os.Exit(code)
}

// serve returns a client for a new worker that answers Generate with handler.
func serve(t *testing.T, handler testserver.Handler) *scheduler.Client {
	t.Helper()
	return dial(t, testserver.Serve(t, testserver.Worker{OnGenerate: handler}.Server()))
}

// dial names the superset unless options say otherwise, so that a fake sees no probes.
func dial(t *testing.T, target string, options ...scheduler.Option) *scheduler.Client {
	t.Helper()
	client, err := scheduler.Dial(target, append([]scheduler.Option{scheduler.WithProtocol(scheduler.SGLang)}, options...)...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { client.Close() })
	return client
}

func generate(t *testing.T, client *scheduler.Client, request scheduler.Request) *scheduler.Result {
	t.Helper()
	result, err := client.Generate(t.Context(), request)
	if err != nil {
		t.Fatal(err)
	}
	return result
}

// drain reads a stream to its end, which must come no later than its first error.
func drain(t *testing.T, client *scheduler.Client, request scheduler.Request) (events []scheduler.Event, failure error) {
	t.Helper()
	for event, err := range client.Stream(t.Context(), request) {
		if failure != nil {
			t.Fatalf("the stream went on after %v", failure)
		}
		if failure = err; err == nil {
			events = append(events, event)
		}
	}
	return events, failure
}

// stream drains a stream that must succeed, and checks that its events add up to its result.
func stream(t *testing.T, client *scheduler.Client, request scheduler.Request) ([]scheduler.Event, *scheduler.Result) {
	t.Helper()
	events, err := drain(t, client, request)
	if err != nil {
		t.Fatal(err)
	}
	result := events[len(events)-1].Result
	sums := make([]scheduler.Completion, len(result.Completions))
	for i, event := range events {
		equal(t, "has a result", event.Result != nil, i == len(events)-1)
		sum := &sums[event.Index]
		sum.TokenIDs = append(sum.TokenIDs, event.TokenIDs...)
		sum.Logprobs = append(sum.Logprobs, event.Logprobs...)
	}
	for index, sample := range result.Completions {
		equal(t, "the events' ids", sums[index].TokenIDs, sample.TokenIDs)
		equal(t, "the events' logprobs", sums[index].Logprobs, sample.Logprobs)
	}
	return events, result
}

// records is what the client should make of testserver.Logprobs.
func records(ids ...uint32) (records []scheduler.TokenLogprob) {
	for _, id := range ids {
		records = append(records, scheduler.TokenLogprob{TokenID: id, Logprob: -float64(id) / 8})
	}
	return records
}

func equal[T any](t *testing.T, what string, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s: got %+v, want %+v", what, got, want)
	}
}

func as[E error](t *testing.T, err error) E {
	t.Helper()
	var found E
	if !errors.As(err, &found) {
		t.Fatalf("got %T (%v), want %T", err, err, found)
	}
	return found
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// wantRequest compares a request in its wire format with want.
func wantRequest(t *testing.T, wire []byte, want proto.Message) {
	t.Helper()
	if got := received(t, wire, want); !proto.Equal(got, want) {
		t.Errorf("got  %v\nwant %v", got, want)
	}
}

// received reads a request as a message of want's kind. Unless want has an id, any will do.
func received(t *testing.T, wire []byte, want proto.Message) proto.Message {
	t.Helper()
	got := want.ProtoReflect().New()
	check(t, proto.Unmarshal(wire, got.Interface()))
	fields := got.Descriptor().Fields()
	if id := cmp.Or(fields.ByName("request_id"), fields.ByName("rid")); id != nil && !want.ProtoReflect().Has(id) {
		equal(t, "has an id", got.Has(id), true)
		got.Clear(id)
	}
	return got.Interface()
}
