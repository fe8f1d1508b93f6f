package schedulertest

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"example.com/sglang-scheduler/bindings/golang/admin"
)

const loopback = "127.0.0.1"

// A run is one life of a server, real or fake. Stop and Kill return once it has ended, and do
// nothing after that.
type run interface {
	Stop(grace time.Duration)
	Kill()
	Running() bool
}

// A readyLine says where a worker listens, and what it serves.
type readyLine struct {
	address string
	facts   map[string]string
}

// A launcher begins a run. It takes the ports of an earlier one, or free ports if before is nil.
type launcher func(before []readyLine) (run, []readyLine, error)

// A fixture is what all of a server's workers and subtests share, and what outlasts its restarts.
type fixture struct {
	options Options
	flags   flags
	workers int
	launch  launcher
	admins  []*admin.Client
	conns   connections

	// restarting keeps two restarts from contending for the ports.
	restarting sync.Mutex
	// mu guards run and ready.
	mu    sync.Mutex
	run   run
	ready []readyLine
}

// begin starts a server that ends with t.
func begin(t testing.TB, options Options, prepare func(*fixture) (launcher, error)) *Server {
	t.Helper()
	f := &fixture{flags: slices.Clone(options.Flags)}
	check := (&Server{t: t}).check
	var err error
	f.options, f.workers, err = options.checked()
	check(err)
	f.launch, err = prepare(f)
	check(err)
	f.run, f.ready, err = f.launch(nil)
	check(err)
	t.Cleanup(func() { f.latest().Stop(0) })

	key := cmp.Or(f.flags.value("--admin-api-key"), f.flags.value("--api-key"))
	for _, line := range f.ready {
		client, err := admin.Dial(line.address, append(f.dialOptions(), admin.WithAPIKey(key))...)
		check(err)
		t.Cleanup(func() { client.Close() })
		f.admins = append(f.admins, client)
	}
	return f.server(t, 0)
}

func (f *fixture) server(t testing.TB, index int) *Server {
	return &Server{Address: f.readyLine(index).address, Admin: f.admins[index], t: t, fixture: f, index: index}
}

func (f *fixture) dialOptions() []grpc.DialOption {
	options := f.conns.dialOptions()
	if config := f.options.ClientTLS; config != nil {
		options = append(options, grpc.WithTransportCredentials(credentials.NewTLS(config)))
	}
	return options
}

func (f *fixture) latest() run {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.run
}

func (f *fixture) readyLine(index int) readyLine {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.ready[index]
}

func (f *fixture) end(how func(run)) {
	how(f.latest())
	ctx, cancel := context.WithTimeout(context.Background(), noticeTimeout)
	defer cancel()
	f.conns.awaitLoss(ctx)
}

func (f *fixture) restart() error {
	f.restarting.Lock()
	defer f.restarting.Unlock()
	f.end(run.Kill)
	next, ready, err := f.launch(f.ready)
	if err != nil {
		return err
	}
	f.mu.Lock()
	f.run, f.ready = next, ready
	f.mu.Unlock()
	ctx, cancel := context.WithTimeout(context.Background(), noticeTimeout)
	defer cancel()
	f.conns.reconnect(ctx)
	return nil
}
