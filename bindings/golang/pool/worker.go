package pool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"

	"example.com/sglang-scheduler/bindings/golang/internal/dial"
	"example.com/sglang-scheduler/bindings/golang/internal/dialect"
	"example.com/sglang-scheduler/bindings/golang/internal/serving"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

const (
	// A worker that is down is checked this often, so that it is used soon after a restart.
	downInterval = 250 * time.Millisecond
	// Failed calls ask for checks, which stay this far apart however many fail.
	checkSpacing = 50 * time.Millisecond
)

// A State says whether a worker is given calls.
type State string

const (
	// Ready means that the worker passed its last health check. Only a ready worker is given calls.
	Ready State = "ready"
	// Down means that the worker cannot be reached, or calls itself unhealthy.
	Down State = "down"
	// Mismatched means that the worker serves another model or tokenizer than the pool does.
	Mismatched State = "mismatched"
	// Draining means that [Pool.Drain] waits for the worker's calls.
	Draining State = "draining"
)

// A Worker is what the pool knew of one worker when [Pool.Workers] was called.
type Worker struct {
	// Target is the address as it was given to [Dial] or [Pool.Add].
	Target string
	// State says whether it is given calls.
	State State
	// Protocol is what it spoke when it last answered. It is empty if it never has.
	Protocol scheduler.Protocol
	// Calls counts the calls of this pool that it is serving.
	Calls int
	// Err says why it is [Down] or [Mismatched], and is otherwise nil.
	Err error
}

// A worker is one target, through all its restarts. One goroutine runs watch for it.
type worker struct {
	target string
	hash   uint64
	// ctx ends when the worker is drained or the pool is closed.
	ctx    context.Context
	stop   context.CancelFunc
	wakeUp chan struct{}
	// keepers counts its open connections, and gone is closed once it has left the pool.
	keepers sync.WaitGroup
	gone    chan struct{}

	state    State
	err      error
	protocol scheduler.Protocol
	// current is nil while there is no connection. It is set whenever the state is Ready.
	current *connection
	calls   int
	// These two count checks, so that a caller can wait for one that began after it asked.
	checksBegun, checksEnded int
}

// A connection is a client for one run of a worker's process. It is never used again once it has been
// lost, since whatever listens at the target next may have another protocol or model.
type connection struct {
	worker *worker
	client *scheduler.Client
	grpc   *grpc.ClientConn
	server serving.Server
	model  model

	calls int
	// avoidUntil is set after a refusal. Until then, other workers are preferred.
	avoidUntil time.Time
	// unused is nil until the connection is retired, and is closed when its last call has ended.
	unused chan struct{}
}

// view needs the pool's mu.
func (w *worker) view() Worker {
	return Worker{Target: w.target, State: w.state, Protocol: w.protocol, Calls: w.calls, Err: w.err}
}

// wake asks for a check without waiting for it.
func (w *worker) wake() {
	select {
	case w.wakeUp <- struct{}{}:
	default:
	}
}

// watch checks w until it is stopped, and removes it once its connections have closed.
func (p *Pool) watch(w *worker) {
	for w.ctx.Err() == nil {
		interval := p.healthInterval
		if p.check(w) == Down {
			interval = min(interval, downInterval)
		}
		spacing := min(interval, checkSpacing)
		pause(w.ctx, spacing, nil)
		pause(w.ctx, interval-spacing, w.wakeUp)
	}
	w.keepers.Wait()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.workers = slices.DeleteFunc(p.workers, func(other *worker) bool { return other == w })
	p.announce()
	close(w.gone)
}

func pause(ctx context.Context, duration time.Duration, wakeUp <-chan struct{}) {
	select {
	case <-time.After(duration):
	case <-wakeUp:
	case <-ctx.Done():
	}
}

// check connects to w if need be, asks for its health, and returns its new state.
func (p *Pool) check(w *worker) State {
	ctx, cancel := context.WithTimeout(w.ctx, p.healthTimeout)
	defer cancel()
	p.mu.Lock()
	w.checksBegun++
	c := w.current
	p.mu.Unlock()

	var err error
	if c == nil {
		c, err = p.connect(ctx, w)
	}
	if err == nil {
		err = c.checkHealth(ctx)
	}
	before, after := p.record(w, c, err)
	if after.State == Mismatched && before != Mismatched {
		slog.Warn("pool: a worker is given no calls", "error", after.Err)
	}
	return after.State
}

// record applies the outcome of a check, which was made on c.
func (p *Pool) record(w *worker, c *connection, err error) (before State, after Worker) {
	p.mu.Lock()
	defer p.mu.Unlock()
	w.checksEnded++
	p.announce()
	switch before = w.state; {
	case w.ctx.Err() != nil:
	case err != nil:
		w.state, w.err = Down, err
	case c == w.current: // Otherwise the connection was lost just after it answered.
		w.state, w.err = Ready, p.model.merge(c.model)
		if w.err != nil {
			w.state = Mismatched
		}
	}
	return before, w.view()
}

// connect gives w a new connection, and learns what is at the other end. Being new, it is not subject
// to gRPC's back-off.
func (p *Pool) connect(ctx context.Context, w *worker) (*connection, error) {
	capture := new(dial.Capture)
	client, err := scheduler.Dial(w.target, slices.Concat(
		[]scheduler.Option{scheduler.WithMaxRetries(0), scheduler.WithDialOptions(capture)}, p.clientOptions)...)
	if err != nil {
		return nil, err
	}
	c := &connection{worker: w, client: client, grpc: capture.Conn}
	if c.server, err = describeServer(ctx, client); err == nil && !p.skipsModelCheck {
		c.model, err = describeModel(ctx, client, w.target)
	}
	if err != nil {
		client.Close()
		return nil, err
	}
	// gRPC lets calls through just before it reports Ready, and keep would take that gap for a loss.
	c.grpc.WaitForStateChange(ctx, connectivity.Connecting)
	p.mu.Lock()
	defer p.mu.Unlock()
	w.current, w.protocol = c, scheduler.Protocol(c.server.Name)
	w.keepers.Go(func() { p.keep(c) })
	return c, nil
}

func describeServer(ctx context.Context, client *scheduler.Client) (serving.Server, error) {
	protocol, err := client.Protocol(ctx)
	if err != nil {
		return serving.Server{}, err
	}
	info, err := client.ServerInfo(ctx)
	return serving.Server{Dialect: dialect.Named(string(protocol)), Args: info.ServerArgs}, unlessUnsupported(err)
}

// checkHealth takes a worker that has no health check for healthy, since it did answer.
func (c *connection) checkHealth(ctx context.Context) error {
	health, err := c.client.Health(ctx)
	if err == nil && !health.Healthy {
		return fmt.Errorf("it is unhealthy: %s", cmp.Or(health.Message, "it gives no reason"))
	}
	return unlessUnsupported(err)
}

func unlessUnsupported(err error) error {
	if errors.Is(err, errors.ErrUnsupported) {
		return nil
	}
	return err
}

// keep retires c when it is lost or its worker is stopped, and closes it after its last call. Calls
// outlive the loss if the server is shutting down gracefully.
func (p *Pool) keep(c *connection) {
	w := c.worker
	c.grpc.WaitForStateChange(w.ctx, connectivity.Ready)

	p.mu.Lock()
	w.current = nil
	if w.state != Draining {
		w.state, w.err = Down, errors.New("its connection closed")
	}
	if c.unused = make(chan struct{}); c.calls == 0 {
		close(c.unused)
	}
	p.mu.Unlock()
	w.wake()

	select {
	case <-c.unused:
	case <-p.ctx.Done():
	}
	c.client.Close()
}
