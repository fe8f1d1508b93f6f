package schedulertest

import (
	"bufio"
	"bytes"
	"cmp"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"
)

const (
	commandVariable = "SGLANG_REF_SERVER"
	keyVariable     = "SGLANG_API_KEY"
	// A real model may have to be read from a slow disk.
	startTimeout = 5 * time.Minute
	stopTimeout  = 5 * time.Second
)

// Start runs sglang-ref-server, from $SGLANG_REF_SERVER or else PATH, and returns once it is ready.
// It serves the model sim unless flags say otherwise, as in
//
//	Start(t, "--model-path", "tiny", "--protocol", "vllm")
//
// With --api-key, the server's Admin and Client send that key. $SGLANG_API_KEY is not passed on, and
// the TLS flags are refused. If the test fails, the server's log is added to the test's.
func Start(t testing.TB, flags ...string) *Server {
	t.Helper()
	if slices.ContainsFunc(flags, func(flag string) bool { return strings.HasPrefix(flag, "--tls-") }) {
		t.Fatalf("schedulertest: Start takes no TLS flags, since its own clients speak plaintext")
	}
	flags, apiKey := cutAPIKey(flags)
	path, err := exec.LookPath(cmp.Or(os.Getenv(commandVariable), "sglang-ref-server"))
	if err != nil {
		t.Fatalf(`schedulertest: %v. Run pip install ".[sim]" in a checkout of sglang-scheduler, `+
			"and put sglang-ref-server on PATH or its path in $%s", err, commandVariable)
	}
	// The last of a repeated flag wins, so the model is a default and the rest is not.
	arguments := slices.Concat([]string{"--model-path", "sim"}, flags,
		[]string{"--host", "127.0.0.1", "--port", "0", "--enable-admin", "--stop-on-stdin-close"})
	server, err := launch(path, arguments, apiKey)
	if err != nil {
		t.Fatalf("schedulertest: %v", err)
	}
	t.Cleanup(func() {
		t.Helper()
		if log := server.stop(); t.Failed() {
			t.Logf("the log of %s:\n%s", server.command, log)
		}
	})
	address, err := server.awaitReady()
	if err != nil {
		t.Fatalf("schedulertest: %v", err)
	}
	return attach(t, address, apiKey)
}

// cutAPIKey keeps the key out of the command line, which a failed test prints.
func cutAPIKey(flags []string) (rest []string, apiKey string) {
	for i := 0; i < len(flags); i++ {
		if key, ok := strings.CutPrefix(flags[i], "--api-key="); ok {
			apiKey = key
		} else if flags[i] == "--api-key" && i+1 < len(flags) {
			i++
			apiKey = flags[i]
		} else {
			rest = append(rest, flags[i])
		}
	}
	return rest, apiKey
}

// A process is a running sglang-ref-server. Other goroutines write its log, so the test may read
// that only once exited is closed.
type process struct {
	command *exec.Cmd
	// stdin is kept open, since the server stops when it closes.
	stdin     io.Closer
	log       bytes.Buffer
	firstLine chan string
	exited    chan struct{}
}

func launch(path string, arguments []string, apiKey string) (*process, error) {
	p := &process{command: exec.Command(path, arguments...), firstLine: make(chan string, 1), exited: make(chan struct{})}
	p.command.Env = slices.DeleteFunc(os.Environ(), func(pair string) bool { return strings.HasPrefix(pair, keyVariable+"=") })
	if apiKey != "" {
		p.command.Env = append(p.command.Env, keyVariable+"="+apiKey)
	}
	output, stdout := io.Pipe()
	p.command.Stdout, p.command.Stderr = stdout, &p.log
	p.command.WaitDelay = time.Second // A wrapper script's child may keep the pipes open.
	var err error
	if p.stdin, err = p.command.StdinPipe(); err != nil {
		return nil, err
	}
	if err := p.command.Start(); err != nil {
		return nil, err
	}
	go func() {
		line, _ := bufio.NewReader(output).ReadString('\n')
		p.firstLine <- line
		io.Copy(io.Discard, output)
	}()
	go func() {
		p.command.Wait()
		stdout.Close()
		close(p.exited)
	}()
	return p, nil
}

func (p *process) awaitReady() (string, error) {
	select {
	case line := <-p.firstLine:
		if line == "" {
			return "", fmt.Errorf("the server ended before it was ready: %v", p.command.ProcessState)
		}
		rest, ok := strings.CutPrefix(strings.TrimSpace(line), "ready grpc://")
		if !ok {
			return "", fmt.Errorf("the server printed %q in place of its ready line", line)
		}
		address, _, _ := strings.Cut(rest, " ")
		return address, nil
	case <-time.After(startTimeout):
		return "", fmt.Errorf("the server was not ready after %v", startTimeout)
	}
}

// stop returns the log, which is safe to read only once the process has ended.
func (p *process) stop() string {
	p.stdin.Close()
	p.command.Process.Signal(syscall.SIGTERM)
	select {
	case <-p.exited:
	case <-time.After(stopTimeout):
		p.command.Process.Kill()
		<-p.exited
	}
	return p.log.String()
}
