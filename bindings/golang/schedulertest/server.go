// Package schedulertest gives a test a worker that says and does exactly what it is told, and keeps
// a journal of what it received. [Fake] runs one in the test's process, and [Start] runs the real
// sglang-ref-server. Both return a [Server], so a test can use either.
package schedulertest

import (
	"context"
	"testing"
	"time"

	"example.com/sglang-scheduler/bindings/golang/admin"
	"example.com/sglang-scheduler/bindings/golang/internal/fakeworker"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// This wait is long enough for a loaded machine, and short enough to fail with a reason before go
// test gives up.
const patience = 30 * time.Second

// A Server is one worker on a loopback port, which is stopped when its test ends. Its methods fail
// that test, so call them from the test's goroutine; elsewhere, use Admin.
type Server struct {
	// Address is "host:port".
	Address string
	// Admin has a connection of its own, which no rule drops.
	Admin *admin.Client

	t       testing.TB
	withKey scheduler.Option
}

// Fake starts a worker in this process. It speaks [scheduler.SGLang] with the byte tokenizer of the
// models tiny and sim, and recites the alphabet unless a rule says otherwise. What needs a model, it
// refuses by name.
func Fake(t testing.TB) *Server {
	t.Helper()
	address, stop, err := fakeworker.Serve()
	if err != nil {
		t.Fatalf("schedulertest: %v", err)
	}
	t.Cleanup(stop)
	return attach(t, address, "")
}

func attach(t testing.TB, address, apiKey string) *Server {
	t.Helper()
	client, err := admin.Dial(address, admin.WithAPIKey(apiKey))
	server := &Server{Address: address, Admin: client, t: t, withKey: scheduler.WithAPIKey(apiKey)}
	server.check(err)
	t.Cleanup(func() { client.Close() })
	return server
}

// Client returns a new client that is closed when the test ends. Its retries are off unless options
// turn them on, so that each fault is seen.
func (s *Server) Client(options ...scheduler.Option) *scheduler.Client {
	s.t.Helper()
	client, err := scheduler.Dial(s.Address, append([]scheduler.Option{scheduler.WithMaxRetries(0), s.withKey}, options...)...)
	s.check(err)
	s.t.Cleanup(func() { client.Close() })
	return client
}

// Script is [admin.Client.Script].
func (s *Server) Script(rules ...admin.Rule) {
	s.t.Helper()
	ctx, cancel := bounded()
	defer cancel()
	s.check(s.Admin.Script(ctx, rules...))
}

// ReleaseStalls is [admin.Client.ReleaseStalls].
func (s *Server) ReleaseStalls() int {
	s.t.Helper()
	ctx, cancel := bounded()
	defer cancel()
	released, err := s.Admin.ReleaseStalls(ctx)
	s.check(err)
	return released
}

// Reset is [admin.Client.Reset].
func (s *Server) Reset() {
	s.t.Helper()
	ctx, cancel := bounded()
	defer cancel()
	s.check(s.Admin.Reset(ctx))
}

// Journal is [admin.Client.Journal].
func (s *Server) Journal() admin.Journal {
	s.t.Helper()
	ctx, cancel := bounded()
	defer cancel()
	journal, err := s.Admin.Journal(ctx)
	s.check(err)
	return journal
}

// WaitFor is [admin.Client.WaitFor]. After 30 s it fails the test, and shows what did arrive.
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
