package fakeworker

import (
	"cmp"
	"net"
	"strconv"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health/grpc_health_v1"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

// A caller who reads nothing would hold up the end of an aborted call for ever.
const abortTimeout = time.Second

// A Config holds the flags of sglang-ref-server that the fake follows. Begin with [Defaults].
type Config struct {
	// Script is the path of a file of rules.
	Script          string
	ServedModelName string
	// These two limit the calls that have a running place, and those that wait for one.
	MaxRunning, MaxQueued int
	// IsEmbedding refuses Generate. Without it the fake serves both Generate and Embed.
	IsEmbedding         bool
	APIKey, AdminAPIKey string
	// These three are the paths of PEM files.
	TLSCert, TLSKey, TLSClientCA string
}

// Defaults returns the config of a server that was given no flags.
func Defaults() Config { return Config{MaxRunning: 256, MaxQueued: 4096} }

// A Server is a worker that listens on a port. It is safe for concurrent use.
type Server struct {
	w        *worker
	grpc     *grpc.Server
	listener net.Listener
	ended    atomic.Bool
}

// Serve starts a worker at "host:port".
func Serve(address string, config Config) (*Server, error) {
	config.ServedModelName = cmp.Or(config.ServedModelName, modelName)
	w := &worker{config: config, journal: journal{changed: make(chan struct{})}}
	options, err := accessOptions(config)
	if config.Script != "" && err == nil {
		w.script, err = readScript(config.Script)
	}
	if err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, err
	}
	server := grpc.NewServer(append(options, grpc.WaitForHandlers(true), grpc.MaxRecvMsgSize(maxMessageBytes),
		grpc.ChainUnaryInterceptor(refuseWeightCalls))...)
	sglangpb.RegisterSglangSchedulerServer(server, w)
	adminpb.RegisterAdminServer(server, adminService{w: w})
	grpc_health_v1.RegisterHealthServer(server, health{w: w})
	sglangpb.RegisterReflection(server)
	go server.Serve(listener)
	return &Server{w: w, grpc: server, listener: listener}, nil
}

// Address returns "host:port".
func (s *Server) Address() string { return s.listener.Addr().String() }

// Facts returns those pairs of the real server's ready line that are true of the fake.
func (s *Server) Facts() map[string]string {
	return map[string]string{"model": s.w.config.ServedModelName, "context_length": strconv.Itoa(contextLength)}
}

// Running reports whether neither Stop nor Kill has ended the server.
func (s *Server) Running() bool { return !s.ended.Load() }

// Stop refuses new calls, and waits for the open ones. It aborts those that stall at once, and the
// rest after grace.
func (s *Server) Stop(grace time.Duration) {
	s.w.mu.Lock()
	s.w.isStopping = true
	for _, open := range s.w.journal.open {
		if open.mayStall || s.w.resumed != nil {
			open.abort()
		}
	}
	s.w.mu.Unlock()
	s.w.awaitIdle(grace)
	s.w.mu.Lock()
	s.w.journal.abortAll()
	s.w.mu.Unlock()

	// The last messages are still queued, and only a graceful stop sends them.
	timer := time.AfterFunc(abortTimeout, s.grpc.Stop)
	defer timer.Stop()
	s.grpc.GracefulStop()
	s.Kill()
}

// Kill closes the port and every connection, and waits for the calls' goroutines.
func (s *Server) Kill() {
	s.listener.Close() // gRPC does not know of it until its goroutine has run.
	s.grpc.Stop()
	s.ended.Store(true)
}

func (w *worker) awaitIdle(timeout time.Duration) {
	for late := time.After(timeout); ; {
		w.mu.Lock()
		isIdle, changed := len(w.journal.open) == 0, w.journal.changed
		w.mu.Unlock()
		if isIdle {
			return
		}
		select {
		case <-changed:
		case <-late:
			return
		}
	}
}
