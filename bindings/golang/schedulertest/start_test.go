package schedulertest_test

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"
	"time"

	"example.com/sglang-scheduler/bindings/golang/schedulertest"
)

// A recorder stands in for a test that is meant to fail.
type recorder struct {
	testing.TB
	output   string
	failed   bool
	cleanups []func()
}

func (r *recorder) Cleanup(cleanup func())          { r.cleanups = append(r.cleanups, cleanup) }
func (r *recorder) Failed() bool                    { return r.failed }
func (r *recorder) Logf(format string, args ...any) { r.output += fmt.Sprintf(format+"\n", args...) }

func (r *recorder) Fatalf(format string, args ...any) {
	r.Logf(format, args...)
	r.failed = true
	runtime.Goexit()
}

func expectFailedStart(t *testing.T, flags []string, wants ...string) {
	t.Helper()
	expectFailure(t, func(t testing.TB) { schedulertest.Start(t, flags...) }, wants...)
}

func expectFailure(t *testing.T, test func(testing.TB), wants ...string) {
	t.Helper()
	r, done := &recorder{TB: t}, make(chan struct{})
	go func() {
		defer close(done)
		test(r)
	}()
	<-done
	for _, cleanup := range slices.Backward(r.cleanups) {
		cleanup()
	}
	for _, want := range wants {
		if !r.failed || !strings.Contains(r.output, want) {
			t.Errorf("want a failure with %q, got:\n%s", want, r.output)
		}
	}
}

func standIn(t *testing.T, script string) {
	path := filepath.Join(t.TempDir(), "server")
	if err := os.WriteFile(path, []byte("#!/bin/sh\n"+script), 0o700); err != nil {
		t.Fatal(err)
	}
	t.Setenv("SGLANG_REF_SERVER", path)
}

func TestAMissingCommandSaysHowToInstallIt(t *testing.T) {
	t.Setenv("SGLANG_REF_SERVER", "")
	t.Setenv("SGLANG_REF_SERVER_FROM", "")
	t.Setenv("PATH", t.TempDir())
	expectFailedStart(t, nil, `pip install "sglang-scheduler[sim] @ git+URL"`, "$SGLANG_REF_SERVER")
}

func TestAnInstallThatIsTooSlowLeavesNoProcess(t *testing.T) {
	folder := t.TempDir()
	pipe := filepath.Join(folder, "pipe")
	if err := exec.Command("mkfifo", pipe).Run(); err != nil {
		t.Fatal(err)
	}
	// The child stands for git. It holds the pipe, and says so if it outlives uv.
	uv := fmt.Sprintf("#!/bin/sh\n(/bin/sleep 20; echo left behind) >%q &\nwait", pipe)
	if err := os.WriteFile(filepath.Join(folder, "uv"), []byte(uv), 0o700); err != nil {
		t.Fatal(err)
	}
	output, err := os.OpenFile(pipe, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer output.Close()
	t.Setenv("SGLANG_REF_SERVER", "")
	t.Setenv("SGLANG_REF_SERVER_FROM", "file://"+folder)
	t.Setenv("PATH", folder)
	expectFailure(t, func(t testing.TB) {
		schedulertest.StartWith(t, schedulertest.Options{StartTimeout: 200 * time.Millisecond})
	}, "uv had not installed the server within StartTimeout")
	if said, _ := io.ReadAll(output); len(said) > 0 {
		t.Errorf("uv's child was %s", said)
	}
}

func TestAFlagThatStartOverridesIsLogged(t *testing.T) {
	standIn(t, "exit 3")
	expectFailedStart(t, []string{"--port=1", "--host", "localhost"}, "--port has no effect", "--host has no effect")
}

func TestAServerThatExitsShowsItsLog(t *testing.T) {
	standIn(t, `echo "cannot use $3" >&2; exit 3`)
	expectFailedStart(t, []string{"--odd"}, "exit status 3", "cannot use --odd")
}

func TestAnotherProgramIsNotTakenForTheServer(t *testing.T) {
	standIn(t, "echo hello; exec cat")
	options := schedulertest.Options{StartTimeout: 100 * time.Millisecond}
	expectFailure(t, func(t testing.TB) { schedulertest.StartWith(t, options) }, "not ready within StartTimeout")
}

func TestTLSNeedsASettingForTheClients(t *testing.T) {
	expectFailedStart(t, []string{"--tls-cert", "cert.pem"}, "needs Options.ClientTLS")
}

func TestTheKeyGoesByTheEnvironmentOnlyIfAFlagGivesIt(t *testing.T) {
	t.Setenv("SGLANG_API_KEY", "stray")
	standIn(t, `echo "key=[$SGLANG_API_KEY] next=$3" >&2`)
	expectFailedStart(t, nil, "key=[]")
	expectFailedStart(t, []string{"--api-key", "given"}, "key=[given] next=--host")
}

func TestTheVariableIsAPathOrACommand(t *testing.T) {
	path := writeFile(t, "my server", []byte("#!/bin/sh\nprintf '[%s]' \"$@\" >&2"))
	for line, want := range map[string]string{
		path: "[--model-path][sim]",
		`'` + path + `'  --from "a[b] @ c" x'"'y ''`: `[--from][a[b] @ c][x"y][][--model-path]`,
		path + " --from": "neither a program's path nor a command",
		`sh "open`:       `leaves a " open`,
	} {
		t.Setenv("SGLANG_REF_SERVER", line)
		expectFailedStart(t, nil, want)
	}
}

func TestUVIsGivenALocationAndNeverOnlyAName(t *testing.T) {
	t.Setenv("SGLANG_REF_SERVER", "")
	t.Setenv("PATH", filepath.Dir(writeFile(t, "uv", []byte("#!/bin/sh\nprintf '<%s>' \"$@\" >&2; exit 1"))))
	folder := filepath.Join(t.TempDir(), "a #1")
	if err := os.CopyFS(folder, fstest.MapFS{"pyproject.toml": {}}); err != nil {
		t.Fatal(err)
	}
	for source, want := range map[string]string{
		folder:                          "<sglang-scheduler[sim] @ file://" + filepath.Dir(folder) + "/a%20%231>",
		"https://git.invalid/a.git@v1":  "<sglang-scheduler[sim] @ git+https://git.invalid/a.git@v1>",
		"git+file:///a":                 "<sglang-scheduler[sim] @ git+file:///a>",
		"git@git.invalid:team/repo.git": "<sglang-scheduler[sim] @ git+ssh://git@git.invalid/team/repo.git>",
		"sglang-scheduler":              "never a package's name",
		"sglang-scheduler[sim]==0.1.0":  "never a package's name",
	} {
		t.Setenv("SGLANG_REF_SERVER_FROM", source)
		expectFailedStart(t, nil, want)
	}
	t.Setenv("SGLANG_REF_SERVER_FROM", folder)
	expectFailedStart(t, []string{"--model-path=tiny"}, "<sglang-scheduler[server] @ file://")
	t.Setenv("PATH", folder)
	expectFailedStart(t, nil, "it needs uv on PATH")
}
