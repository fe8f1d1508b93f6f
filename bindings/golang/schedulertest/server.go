// Package schedulertest gives a test a worker that says and does exactly what it is told, and keeps
// a journal of what it received. [Fake] runs one in the test's process, and [Start] runs the real
// sglang-ref-server. Both return a [Server], so a test can use either.
package schedulertest

import (
	"context"
	"maps"
	"net"
	"testing"
	"time"

	"example.com/sglang-scheduler/bindings/golang/admin"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// This wait is long enough for a loaded machine, and short enough to fail with a reason before go
// test gives up.
const patience = 30 * time.Second

// A Server is a worker on a loopback port, which is stopped when the test that started it ends. Its
// methods fail that test, so call them from the test's goroutine. In a subtest use [Server.For], and
// in other goroutines use Admin.
type Server struct {
	// Address is "host:port".
	Address string
	// Admin has a connection of its own, which no rule drops.
	Admin *admin.Client

	t       testing.TB
	fixture *fixture
	// index is this worker's place among the fixture's.
	index int
}

// For returns the same worker for the subtest t. A failure of its methods fails only t, and its
// clients are closed when t ends. Rules and the journal are shared, so begin with [Server.Reset].
func (s *Server) For(t testing.TB) *Server { return s.fixture.server(t, s.index) }

// Workers returns every worker that the flag --workers asked for. The server that was started
// stands for the first. Each has its own script and journal, but they stop and restart together:
// to lose one worker and keep another, start two servers.
func (s *Server) Workers() []*Server {
	workers := make([]*Server, len(s.fixture.admins))
	for i := range workers {
		workers[i] = s.fixture.server(s.t, i)
	}
	return workers
}

// Facts returns the key=value pairs of the line that this worker printed when it was ready, such as
// "model" and "metrics_port".
func (s *Server) Facts() map[string]string { return maps.Clone(s.fixture.readyLine(s.index).facts) }

// HTTPURL returns where the worker serves SGLang's HTTP API. It needs the flag --http-port.
func (s *Server) HTTPURL() string {
	s.t.Helper()
	port, ok := s.Facts()["http_port"]
	if !ok {
		s.t.Fatalf(`schedulertest: this server has no HTTP port: give Start "--http-port", "0"`)
	}
	scheme := "http://"
	if s.fixture.options.ClientTLS != nil {
		scheme = "https://"
	}
	return scheme + net.JoinHostPort(loopback, port)
}

// Client returns a new client that is closed when the test ends. It has the server's key and
// [Options.ClientTLS]. Its retries are off unless options turn them on, so that each fault is seen.
func (s *Server) Client(options ...scheduler.Option) *scheduler.Client {
	s.t.Helper()
	client, err := scheduler.Dial(s.Address, append([]scheduler.Option{
		scheduler.WithMaxRetries(0),
		scheduler.WithAPIKey(s.fixture.flags.value("--api-key")),
		scheduler.WithDialOptions(s.fixture.dialOptions()...),
	}, options...)...)
	s.check(err)
	s.t.Cleanup(func() { client.Close() })
	return client
}

// Script replaces the worker's rules, as [admin.Client.Script] does. A bad rule fails the test.
func (s *Server) Script(rules ...admin.Rule) {
	s.t.Helper()
	ctx, cancel := bounded()
	defer cancel()
	s.check(s.Admin.Script(ctx, rules...))
}

// ReleaseStalls lets the calls that are stalled now go on, and returns their number.
func (s *Server) ReleaseStalls() int {
	s.t.Helper()
	ctx, cancel := bounded()
	defer cancel()
	released, err := s.Admin.ReleaseStalls(ctx)
	s.check(err)
	return released
}

// Reset aborts every call, and empties the script, the journal and the prefix cache, on all the
// server's workers. For one of them, use [admin.Client.Reset].
func (s *Server) Reset() {
	s.t.Helper()
	ctx, cancel := bounded()
	defer cancel()
	for _, worker := range s.fixture.admins {
		s.check(worker.Reset(ctx))
	}
}

// Journal returns the worker's latest calls, in order of arrival.
func (s *Server) Journal() admin.Journal {
	s.t.Helper()
	ctx, cancel := bounded()
	defer cancel()
	journal, err := s.Admin.Journal(ctx)
	s.check(err)
	return journal
}

// WaitFor returns the journal once each of its counts is at least that in least. After 30 s it fails
// the test, and shows what did arrive.
func (s *Server) WaitFor(least admin.Counts) admin.Journal {
	s.t.Helper()
	ctx, cancel := bounded()
	defer cancel()
	journal, err := s.Admin.WaitFor(ctx, least)
	if err != nil {
		s.t.Fatalf("schedulertest: waited for %+v, but the calls are %v: %v", least, s.Journal().Outcomes(), err)
	}
	return journal
}

// Stop shuts the server down as SIGTERM does, and waits for that. Stalled calls are aborted at once,
// and others that are still open after [Options.StopGrace]. Any goroutine may call it.
func (s *Server) Stop() { s.fixture.end(func(r run) { r.Stop(s.fixture.options.StopGrace) }) }

// Kill ends the server at once, as a crash would: open calls fail with UNAVAILABLE, and the port
// refuses connections. Any goroutine may call it.
func (s *Server) Kill() { s.fixture.end(run.Kill) }

// Restart starts the server again on the same ports, and kills it first if it is running. It has
// forgotten its journal, and all rules but those of --script. Admin and the clients from
// [Server.Client] work as soon as it returns; other clients reconnect in their own time.
func (s *Server) Restart() {
	s.t.Helper()
	s.check(s.fixture.restart())
}

// Running reports whether the server is up. It is not after Stop, Kill or a crash.
func (s *Server) Running() bool { return s.fixture.latest().Running() }

// PID returns the id of the server's process, or of the command that wraps it. It fails the test on
// the fake, which has no process.
func (s *Server) PID() int {
	s.t.Helper()
	return s.process("PID").command.Process.Pid
}

// Log returns what the server has logged since it last started. It fails the test on the fake,
// which keeps only a journal.
func (s *Server) Log() string {
	s.t.Helper()
	return s.process("Log").log.String()
}

func (s *Server) process(method string) *process {
	s.t.Helper()
	p, ok := s.fixture.latest().(*process)
	if !ok {
		s.t.Fatalf("schedulertest: %s needs a process, which the fake lacks: use Start", method)
	}
	return p
}

func (s *Server) check(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatalf("schedulertest: %v", err)
	}
}

// bounded does not use the test's context, which has ended by the time that its cleanups read the
// journal.
func bounded() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.Background(), patience)
}
