package pool_test

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/pool"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/text"
)

var _ text.Backend = (*pool.Pool)(nil)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// Detecting the protocol is slow under the race detector, so most tests name it.
var knownProtocol = scheduler.WithProtocol(scheduler.SGLang)

var usualArchive = testserver.TokenizerArchive(testserver.TokenizerFiles())

var short = scheduler.Request{InputIDs: []uint32{1, 2}, MaxNewTokens: scheduler.Ptr(3)}

// A mock is a worker that can be killed, and started again on its port.
type mock struct {
	testserver.Worker
	address   string
	server    *grpc.Server
	model     string
	vocabSize int32
	archive   []*sglangpb.GetTokenizerChunk

	calls, aborts atomic.Int64
	unhealthy     atomic.Bool
}

// newMock starts a worker that answers with handler, after each change has been applied to it.
func newMock(t testing.TB, handler testserver.Handler, changes ...func(*mock)) *mock {
	m := &mock{address: "127.0.0.1:0", model: "m", vocabSize: 300, archive: usualArchive}
	m.OnServerInfo = testserver.Extensions()
	m.OnGenerate = func(request *sglangpb.GenerateRequest, stream testserver.Stream) error {
		m.calls.Add(1)
		return handler(request, stream)
	}
	for _, change := range changes {
		change(m)
	}
	m.start()
	t.Cleanup(m.kill)
	return m
}

func (m *mock) start() {
	listener := must(net.Listen("tcp", m.address))
	m.address, m.server = listener.Addr().String(), grpc.NewServer(grpc.WaitForHandlers(true))
	sglangpb.RegisterSglangSchedulerServer(m.server, m)
	sglangpb.RegisterReflection(m.server)
	go m.server.Serve(listener)
	// A server that is killed before it serves would still hold its port for a moment.
	client := must(scheduler.Dial(m.address, knownProtocol))
	defer client.Close()
	must(client.Health(context.Background()))
}

func (m *mock) kill() { m.server.Stop() }

func (m *mock) HealthCheck(context.Context, *sglangpb.HealthCheckRequest) (*sglangpb.HealthCheckResponse, error) {
	return &sglangpb.HealthCheckResponse{Healthy: !m.unhealthy.Load()}, nil
}

func (m *mock) GetModelInfo(context.Context, *sglangpb.GetModelInfoRequest) (*sglangpb.GetModelInfoResponse, error) {
	return &sglangpb.GetModelInfoResponse{ModelPath: m.model, VocabSize: m.vocabSize, IsGeneration: true}, nil
}

func (m *mock) GetTokenizer(_ *sglangpb.GetTokenizerRequest, stream sglangpb.SglangScheduler_GetTokenizerServer) error {
	for _, piece := range m.archive {
		if err := stream.Send(piece); err != nil {
			return err
		}
	}
	return nil
}

func (m *mock) Abort(context.Context, *sglangpb.AbortRequest) (*sglangpb.AbortResponse, error) {
	m.aborts.Add(1)
	return &sglangpb.AbortResponse{Success: true}, nil
}

// stall never answers.
func stall(_ *sglangpb.GenerateRequest, stream testserver.Stream) error {
	<-stream.Context().Done()
	return stream.Context().Err()
}

// gated answers once gate is closed.
func gated(gate <-chan struct{}) testserver.Handler {
	return func(request *sglangpb.GenerateRequest, stream testserver.Stream) error {
		select {
		case <-gate:
			return testserver.Count(request, stream)
		case <-stream.Context().Done():
			return stream.Context().Err()
		}
	}
}

func failing(err error) testserver.Handler {
	return func(*sglangpb.GenerateRequest, testserver.Stream) error { return err }
}

// dial returns a pool in which every mock that is up is ready.
func dial(t testing.TB, mocks []*mock, options ...pool.Option) *pool.Pool {
	p := must(pool.Dial(t.Context(), nil, append(options, pool.WithClientOptions(knownProtocol))...))
	t.Cleanup(func() { p.Close() })
	for _, m := range mocks {
		if err := p.Add(t.Context(), m.address); err != nil {
			t.Fatal(err)
		}
	}
	return p
}

// dialInOrder returns a pool whose first call tries the mocks in order.
func dialInOrder(t testing.TB, first, second *mock, options ...pool.Option) *pool.Pool {
	// Ties between workers begin with the one that was added second.
	return dial(t, []*mock{second, first}, options...)
}

// A way makes a call, and returns the tokens that reached the caller.
type way func(ctx context.Context, p *pool.Pool, request scheduler.Request) (tokens int, err error)

var ways = map[string]way{"Stream": stream, "Generate": generate}

func stream(ctx context.Context, p *pool.Pool, request scheduler.Request) (tokens int, err error) {
	for event, err := range p.Stream(ctx, request) {
		if err != nil {
			return tokens, err
		}
		tokens += len(event.TokenIDs)
	}
	return tokens, nil
}

func generate(ctx context.Context, p *pool.Pool, request scheduler.Request) (int, error) {
	result, err := p.Generate(ctx, request)
	if err != nil {
		return 0, err
	}
	return len(result.Completions[0].TokenIDs), nil
}

// inBackground makes a call, and sends its error.
func inBackground(t testing.TB, call way, p *pool.Pool, request scheduler.Request) <-chan error {
	done := make(chan error, 1)
	go func() {
		_, err := call(t.Context(), p, request)
		done <- err
	}()
	return done
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

func waitForState(t testing.TB, p *pool.Pool, index int, state pool.State) {
	t.Helper()
	eventually(t, "a worker is "+string(state), func() bool { return p.Workers()[index].State == state })
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
