package schedulertest

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"time"
)

const exitTimeout = 10 * time.Second

var (
	readyPattern = regexp.MustCompile(`ready grpcs?://(\S+)(.*)`)
	factPattern  = regexp.MustCompile(`(\w+)=("(?:[^"\\]|\\.)*"|\S+)`)
)

// A process is a run of sglang-ref-server, with any command that wraps it.
type process struct {
	command *exec.Cmd
	// stdin is kept open, since the server stops when it closes. So it never outlives the tests.
	stdin io.Closer
	log   sharedLog
	// ready gets all the workers' lines at once.
	ready  chan []readyLine
	exited chan struct{}
}

func startProcess(command, environment []string, workers int) (*process, error) {
	p := &process{command: exec.Command(command[0], command[1:]...), ready: make(chan []readyLine, 1), exited: make(chan struct{})}
	output, stdout := io.Pipe()
	p.command.Env, p.command.Stdout, p.command.Stderr = environment, stdout, &p.log
	p.command.WaitDelay = time.Second // A wrapper's child may keep the pipes open.
	giveOwnGroup(p.command)
	var err error
	if p.stdin, err = p.command.StdinPipe(); err != nil {
		return nil, err
	}
	if err := p.command.Start(); err != nil {
		return nil, err
	}
	go func() {
		p.command.Wait()
		killGroup(p.command)
		stdout.Close()
	}()
	go func() {
		defer close(p.exited)
		p.readOutput(bufio.NewReader(output), workers)
	}()
	return p, nil
}

// readOutput takes the ready lines, and logs the rest, since a logit processor may print.
func (p *process) readOutput(output *bufio.Reader, workers int) {
	var ready []readyLine
	for len(ready) < workers {
		line, err := output.ReadString('\n')
		if found := readyPattern.FindStringSubmatch(line); found != nil {
			ready = append(ready, readyLine{found[1], parseFacts(found[2])})
		} else {
			io.WriteString(&p.log, line)
		}
		if err != nil {
			return
		}
	}
	p.ready <- ready
	io.Copy(&p.log, output)
}

func parseFacts(pairs string) map[string]string {
	facts := map[string]string{}
	for _, pair := range factPattern.FindAllStringSubmatch(pairs, -1) {
		value := pair[2]
		if strings.HasPrefix(value, `"`) {
			json.Unmarshal([]byte(pair[2]), &value)
		}
		facts[pair[1]] = value
	}
	return facts
}

func (p *process) awaitReady(timeout time.Duration) ([]readyLine, error) {
	select {
	case ready := <-p.ready:
		return ready, nil
	case <-p.exited:
		return nil, fmt.Errorf("the server ended before it was ready: %v", p.command.ProcessState)
	case <-time.After(timeout):
		return nil, fmt.Errorf("the server was not ready within StartTimeout, %v", timeout)
	}
}

func (p *process) Stop(grace time.Duration) {
	// The signal makes the server drain, and the end of its input makes it abort what is left.
	p.command.Process.Signal(syscall.SIGTERM)
	p.awaitExit(grace)
	p.stdin.Close()
	p.awaitExit(exitTimeout)
	p.Kill()
}

func (p *process) Kill() {
	if p.Running() {
		killGroup(p.command)
	}
	<-p.exited
}

func (p *process) Running() bool {
	select {
	case <-p.exited:
		return false
	default:
		return true
	}
}

func (p *process) awaitExit(timeout time.Duration) {
	select {
	case <-p.exited:
	case <-time.After(timeout):
	}
}

// A sharedLog may be read while it is written.
type sharedLog struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *sharedLog) Write(data []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(data)
}

func (l *sharedLog) String() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.String()
}
