package schedulertest

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"example.com/sglang-scheduler/bindings/golang/internal/fakeworker"
)

// Fake starts a worker in this process. It speaks the protocol "sglang" with the byte tokenizer of
// the models tiny and sim, and recites the alphabet unless a rule says otherwise. It embeds too, for
// which the real server needs --is-embedding: equal inputs get equal vectors, of 32 values and length
// 1. What needs a model, it refuses by name.
func Fake(t testing.TB) *Server {
	t.Helper()
	return FakeWith(t, Options{})
}

// FakeWith is [Fake] with options. The fake takes the flags --workers, --script, --is-embedding,
// --served-model-name, --max-running-requests, --max-queued-requests, --api-key, --admin-api-key,
// --tls-cert, --tls-key and --tls-client-ca. Any other fails the test.
func FakeWith(t testing.TB, options Options) *Server {
	t.Helper()
	return begin(t, options, func(f *fixture) (launcher, error) {
		config, err := fakeConfig(f.flags)
		return func(before []readyLine) (run, []readyLine, error) { return launchFakes(config, f.workers, before) }, err
	})
}

func fakeConfig(given flags) (config fakeworker.Config, err error) {
	config = fakeworker.Defaults()
	set := flag.NewFlagSet("", flag.ContinueOnError)
	set.SetOutput(io.Discard)
	set.String("workers", "", "")
	set.BoolVar(&config.IsEmbedding, "is-embedding", false, "")
	set.IntVar(&config.MaxRunning, "max-running-requests", config.MaxRunning, "")
	set.IntVar(&config.MaxQueued, "max-queued-requests", config.MaxQueued, "")
	for name, value := range map[string]*string{
		"script": &config.Script, "served-model-name": &config.ServedModelName,
		"api-key": &config.APIKey, "admin-api-key": &config.AdminAPIKey,
		"tls-cert": &config.TLSCert, "tls-key": &config.TLSKey, "tls-client-ca": &config.TLSClientCA,
	} {
		set.StringVar(value, name, "", "")
	}
	// Package flag would also take -name, which the real server does not.
	for i := 0; i < len(given); i++ {
		name, _, isJoined := strings.Cut(given[i], "=")
		if !strings.HasPrefix(name, "--") || set.Lookup(name[2:]) == nil {
			return config, fmt.Errorf("the fake does not take %s: use Start", name)
		}
		if !isJoined && name != "--is-embedding" {
			i++
		}
	}
	if err = set.Parse(given); err == nil && (config.MaxRunning < 1 || config.MaxQueued < 0) {
		err = errors.New("--max-running-requests must be at least 1, and --max-queued-requests at least 0")
	}
	return config, err
}

// fakes is a run of workers in this process.
type fakes []*fakeworker.Server

func launchFakes(config fakeworker.Config, count int, before []readyLine) (run, []readyLine, error) {
	var started fakes
	var ready []readyLine
	for i := range count {
		var earlier readyLine
		if before != nil {
			earlier = before[i]
		}
		server, err := fakeworker.Serve(cmp.Or(earlier.address, net.JoinHostPort(loopback, "0")), config)
		if err != nil {
			started.Kill()
			return nil, nil, err
		}
		started, ready = append(started, server), append(ready, readyLine{server.Address(), server.Facts()})
	}
	return started, ready, nil
}

func (f fakes) Stop(grace time.Duration) {
	var all sync.WaitGroup
	for _, server := range f {
		all.Go(func() { server.Stop(grace) })
	}
	all.Wait()
}

func (f fakes) Kill() {
	for _, server := range f {
		server.Kill()
	}
}

func (f fakes) Running() bool { return slices.ContainsFunc(f, (*fakeworker.Server).Running) }
