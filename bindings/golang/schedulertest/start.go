package schedulertest

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// Another program may take a port between our choice of it and the server's start.
const portAttempts = 3

// keyVariables carry the keys, which on a command line would show in ps and in a failed test's log.
var keyVariables = map[string]string{"--api-key": "SGLANG_API_KEY", "--admin-api-key": "SGLANG_ADMIN_API_KEY"}

// portFlags gives the flag for each port that a ready line may name.
var portFlags = map[string]string{
	"http_port": "--http-port", "metrics_port": "--metrics-port", "bootstrap_port": "--disaggregation-bootstrap-port",
}

// Start runs sglang-ref-server on a free loopback port, and returns once it is ready. It serves the
// model sim unless flags say otherwise, as in
//
//	Start(t, "--model-path", "tiny", "--protocol", "vllm")
//
// The server is $SGLANG_REF_SERVER, which is a path or a command line, or else it is found on PATH.
// If it is not there, uv installs it from $SGLANG_REF_SERVER_FROM, which is a folder or a git URL.
//
// With --api-key and --admin-api-key, the server's Client and Admin send those keys; keys in the
// environment are not passed on. If the test fails, the server's log is added to the test's.
func Start(t testing.TB, flags ...string) *Server {
	t.Helper()
	return StartWith(t, Options{Flags: flags})
}

// StartWith is [Start] with options, which TLS needs.
func StartWith(t testing.TB, options Options) *Server {
	t.Helper()
	for _, name := range []string{"--host", "--port"} {
		if flags(options.Flags).value(name) != "" {
			t.Logf("schedulertest: %s has no effect, since the server takes a free loopback port", name)
		}
	}
	s := &starter{}
	t.Cleanup(func() {
		t.Helper()
		for _, p := range s.launched {
			if t.Failed() {
				t.Logf("the log of %s:\n%s", p.command, p.log.String())
			}
		}
	})
	return begin(t, options, s.prepare)
}

// A starter launches the real server, each time with the same command.
type starter struct {
	fixture              *fixture
	command, environment []string
	launched             []*process
}

func (s *starter) prepare(f *fixture) (launcher, error) {
	given := f.flags
	program, err := findServer(cmp.Or(given.value("--model-path"), "sim"), f.options.StartTimeout)
	if err != nil {
		return nil, err
	}
	s.fixture, s.environment = f, os.Environ()
	for name, variable := range keyVariables {
		s.environment = slices.DeleteFunc(s.environment, func(pair string) bool { return strings.HasPrefix(pair, variable+"=") })
		var key string
		if key, given = given.cut(name); key != "" {
			s.environment = append(s.environment, variable+"="+key)
		}
	}
	// The last of a repeated flag wins, so what comes before the caller's flags is a default.
	defaults := []string{"--model-path", "sim"}
	if given.value("--replay") != "" {
		defaults = nil
	}
	if given.hasSwitch("--enable-metrics") {
		defaults = append(defaults, portFlags["metrics_port"], "0")
	}
	if given.value("--disaggregation-mode") == "prefill" {
		defaults = append(defaults, portFlags["bootstrap_port"], "0")
	}
	s.command = slices.Concat(program, defaults, given, []string{"--host", loopback, "--enable-admin", "--stop-on-stdin-close"})
	return s.launch, nil
}

func (s *starter) launch(before []readyLine) (run, []readyLine, error) {
	for attempt := 1; ; attempt++ {
		ports, err := s.ports(before)
		if err != nil {
			return nil, nil, err
		}
		p, err := startProcess(slices.Concat(s.command, ports), s.environment, s.fixture.workers)
		if err != nil {
			return nil, nil, err
		}
		s.launched = append(s.launched, p)
		ready, err := p.awaitReady(s.fixture.options.StartTimeout)
		if err == nil {
			return p, ready, nil
		}
		p.Kill()
		if attempt == portAttempts || !strings.Contains(p.log.String(), "cannot listen") {
			return nil, nil, err
		}
	}
}

// ports returns the flags that say where to listen.
func (s *starter) ports(before []readyLine) ([]string, error) {
	switch {
	case before != nil:
		_, port, err := net.SplitHostPort(before[0].address)
		ports := []string{"--port", port}
		for fact, name := range portFlags {
			// Several workers' other ports are not consecutive, so no flag could name them.
			if port, ok := before[0].facts[fact]; ok && len(before) == 1 {
				ports = append(ports, name, port)
			}
		}
		return ports, err
	case s.fixture.workers == 1:
		return []string{"--port", "0"}, nil
	}
	// A restart can ask for several workers' ports only if they are consecutive.
	for range 100 {
		if first, ok := tryConsecutivePorts(s.fixture.workers); ok {
			return []string{"--port", strconv.Itoa(first)}, nil
		}
	}
	return nil, fmt.Errorf("--workers: found no %d consecutive ports that are free", s.fixture.workers)
}

func tryConsecutivePorts(count int) (first int, ok bool) {
	for i := range count {
		listener, err := net.Listen("tcp", net.JoinHostPort(loopback, strconv.Itoa(first+i)))
		if err != nil {
			return 0, false
		}
		defer listener.Close()
		first = cmp.Or(first, listener.Addr().(*net.TCPAddr).Port)
	}
	return first, true
}
