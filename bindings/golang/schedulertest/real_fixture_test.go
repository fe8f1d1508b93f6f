//go:build realserver

package schedulertest_test

import (
	"net/http"
	"os"
	"strings"
	"testing"

	"example.com/sglang-scheduler/bindings/golang/schedulertest"
)

func TestFixtureKeepsItsOtherPortsAndItsLog(t *testing.T) {
	server := schedulertest.Start(t, "--http-port", "0", "--enable-metrics", "--threads", "1")
	url, metrics, pid := server.HTTPURL(), server.Facts()["metrics_port"], server.PID()
	server.Restart()
	if server.HTTPURL() != url || metrics == "" || server.Facts()["metrics_port"] != metrics || server.PID() == pid {
		t.Errorf("%s and %s became %v", url, metrics, server.Facts())
	}
	reply := must((&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}).Get(url + "/health"))
	if reply.Body.Close(); reply.StatusCode != http.StatusOK {
		t.Errorf("/health gave %s", reply.Status)
	}
	if server.Stop(); !strings.Contains(server.Log(), "draining") {
		t.Errorf("the log is %q", server.Log())
	}
}

func TestFixtureImpersonatesAModel(t *testing.T) {
	server := schedulertest.Start(t, "--sim-model", "tiny", "--sim-memory-gb", "1")
	// In 16 bits, a token of tiny has 256 bytes of KV.
	if facts := server.Facts(); facts["model"] != "tiny" || facts["max_total_tokens"] != "4194304" {
		t.Errorf("the ready line has %v", facts)
	}
}

// A server that merely lost its input would abort the call in good order.
func expectKillToCrash(t *testing.T, server *schedulertest.Server) {
	open := stalledCall(t.Context(), t, server)
	server.Kill()
	expectClosedPort(t, server)
	open.expect(t, "Unavailable")
}

func TestFixtureKillsAServerBehindAWrapper(t *testing.T) {
	wrapper := writeFile(t, "wrapper", []byte("#!/bin/sh\n\"$@\"\nexit\n"))
	t.Setenv("SGLANG_REF_SERVER", `"`+wrapper+`" "`+os.Getenv("SGLANG_REF_SERVER")+`"`)
	expectKillToCrash(t, schedulertest.Start(t))
}

// tests/interop runs this with each way to find the server.
func TestFixtureIsFoundByTheEnvironment(t *testing.T) {
	server := schedulertest.Start(t)
	expectKillToCrash(t, server)
	server.Restart()
	t.Logf("the server says %q and has %v", must(say(t, server.Client())), server.Facts())
}
