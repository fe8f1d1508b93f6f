package schedulertest_test

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"math"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/admin"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/schedulertest"
)

// The released signatures must keep compiling.
var (
	_ func(testing.TB) *schedulertest.Server            = schedulertest.Fake
	_ func(testing.TB, ...string) *schedulertest.Server = schedulertest.Start
)

// onEach runs test on a new server of each kind.
func onEach(t *testing.T, options schedulertest.Options, test func(*testing.T, *schedulertest.Server)) {
	for kind, start := range workers {
		t.Run(kind, func(t *testing.T) { test(t, start(t, options)) })
	}
}

func with(flags ...string) schedulertest.Options { return schedulertest.Options{Flags: flags} }

func say(t *testing.T, client *scheduler.Client) (string, error) {
	result, err := client.Generate(t.Context(), scheduler.Request{InputIDs: ids("hi"), MaxNewTokens: at(9)})
	if err != nil {
		return "", err
	}
	return spell(result.Completions[0].TokenIDs), nil
}

func writeFile(t *testing.T, name string, content []byte) string {
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, content, 0o700); err != nil {
		t.Fatal(err)
	}
	return path
}

func expectClosedPort(t *testing.T, server *schedulertest.Server) {
	t.Helper()
	if conn, err := net.Dial("tcp", server.Address); err == nil {
		conn.Close()
		t.Error("the port is still open")
	}
	if server.Running() {
		t.Error("the server is still running")
	}
}

func TestFixtureIsKilledRestartedAndStopped(t *testing.T) {
	onEach(t, schedulertest.Options{StopGrace: time.Millisecond}, func(t *testing.T, server *schedulertest.Server) {
		client := server.Client()
		must(say(t, client))
		server.Reset()
		open := stalledCall(t.Context(), t, server)
		server.Kill()
		open.expect(t, "Unavailable")
		expectClosedPort(t, server)
		if _, err := say(t, client); status.Code(err) != codes.Unavailable {
			t.Errorf("a dead server gave %v", err)
		}

		server.Restart()
		if len(server.Journal()) != 0 || !server.Running() {
			t.Errorf("after a restart the journal is %v", server.Journal())
		}
		if _, err := say(t, client); err != nil {
			t.Errorf("the old client got %v", err)
		}

		server.Reset()
		stalled := stalledCall(t.Context(), t, server)
		server.Script(rule{Text: "ab", ChunkDelay: time.Hour})
		slow := begin(t.Context(), t, server, id("slow"))
		slow.expect(t, "0:a")
		server.Stop()
		stalled.expect(t, "0=a/abort OK")
		slow.expect(t, "0=a/abort OK")
		expectClosedPort(t, server)
		server.Stop()
		server.Kill()
	})
}

func TestFixtureLetsOpenCallsFinishWhenItStops(t *testing.T) {
	onEach(t, schedulertest.Options{StopGrace: time.Minute}, func(t *testing.T, server *schedulertest.Server) {
		server.Script(rule{Tokens: ids("abc"), ChunkDelay: 50 * time.Millisecond})
		open := begin(t.Context(), t, server)
		open.expect(t, "0:a")
		server.Stop()
		open.expect(t, "0:b 0:c 0=abc/stop OK")
	})
}

func TestFixtureHasWorkersWithAScriptFileAndFacts(t *testing.T) {
	asWindowsSavesIt := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder()
	script := writeFile(t, "rules.json", must(asWindowsSavesIt.Bytes([]byte("{\"version\": 1,\r\n\"rules\": [{\"text\": \"file\"}]}\r\n"))))
	const name = `a "b" c=é`
	onEach(t, with("--workers=2", "--script", script, "--served-model-name", name), func(t *testing.T, server *schedulertest.Server) {
		both := server.Workers()
		if len(both) != 2 || both[0].Address != server.Address || both[1].Facts()["model"] != name {
			t.Fatalf("got %d workers with %v", len(both), server.Facts())
		}
		expect := func(first, second string) {
			t.Helper()
			if a, b := must(say(t, both[0].Client())), must(say(t, both[1].Client())); a != first || b != second {
				t.Errorf("the workers said %q and %q", a, b)
			}
		}
		both[1].Script(rule{Text: "own"})
		expect("file$", "own$")
		server.Restart()
		expect("file$", "file$")
		server.Reset()
		if journal := both[1].Journal(); len(journal) != 0 {
			t.Errorf("Reset left %v", journal)
		}
	})
}

// selfSigned returns the flags and the client's settings for mutual TLS with one certificate.
func selfSigned(t *testing.T) ([]string, *tls.Config) {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	template := &x509.Certificate{
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour),
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, IsCA: true, BasicConstraintsValid: true,
	}
	template.Subject.CommonName = "worker"
	cert := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: must(x509.CreateCertificate(rand.Reader, template, template, key.Public(), key))})
	secret := pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(key))})
	config := &tls.Config{RootCAs: x509.NewCertPool(), Certificates: []tls.Certificate{must(tls.X509KeyPair(cert, secret))}}
	config.RootCAs.AppendCertsFromPEM(cert)
	path := writeFile(t, "cert.pem", cert)
	return []string{"--tls-cert", path, "--tls-key", writeFile(t, "key.pem", secret), "--tls-client-ca", path}, config
}

func TestFixtureHasTLSAndKeys(t *testing.T) {
	flags, config := selfSigned(t)
	options := schedulertest.Options{Flags: append(flags, "--api-key", "caller", "--admin-api-key=owner"), ClientTLS: config}
	onEach(t, options, func(t *testing.T, server *schedulertest.Server) {
		server.Script(rule{Times: 1, DropAfterTokens: at(0)}, rule{Text: "safe"})
		if _, err := say(t, server.Client()); status.Code(err) != codes.Unavailable {
			t.Errorf("a drop gave %v", err)
		}
		if said, err := say(t, server.Client()); said != "safe$" {
			t.Errorf("got %q, %v", said, err)
		}
		over := func(transport credentials.TransportCredentials) scheduler.Option {
			return scheduler.WithDialOptions(grpc.WithTransportCredentials(transport))
		}
		for name, bad := range map[string]struct {
			option scheduler.Option
			want   codes.Code
		}{
			"a wrong key":    {scheduler.WithAPIKey("other"), codes.Unauthenticated},
			"plaintext":      {over(insecure.NewCredentials()), codes.Unavailable},
			"no certificate": {over(credentials.NewTLS(&tls.Config{RootCAs: config.RootCAs})), codes.Unavailable},
		} {
			if _, err := say(t, server.Client(bad.option)); status.Code(err) != bad.want {
				t.Errorf("%s gave %v", name, err)
			}
		}
		caller := must(admin.Dial(server.Address, admin.WithAPIKey("caller"), grpc.WithTransportCredentials(credentials.NewTLS(config))))
		defer caller.Close()
		if err := caller.Reset(t.Context()); status.Code(err) != codes.Unauthenticated || !strings.Contains(err.Error(), "admin API key") {
			t.Errorf("the callers' key gave %v", err)
		}
	})
}

func TestFixtureEmbeds(t *testing.T) {
	onEach(t, with("--is-embedding"), func(t *testing.T, server *schedulertest.Server) {
		embed := func(text string) ([]float32, error) {
			return server.Client().Embed(t.Context(), scheduler.EmbedRequest{InputIDs: ids(text), RequestID: "r"})
		}
		server.Script(rule{Text: "never for Embed", Status: codes.Internal})
		vector, square := must(embed("ab")), 0.0
		for _, value := range vector {
			square += float64(value * value)
		}
		if len(vector) != 32 || math.Abs(square-1) > 1e-5 || !slices.Equal(vector, must(embed("ab"))) || slices.Equal(vector, must(embed("ba"))) {
			t.Errorf("got %v", vector)
		}
		if _, err := say(t, server.Client()); status.Code(err) != codes.InvalidArgument {
			t.Errorf("Generate gave %v", err)
		}

		for _, fault := range []struct {
			rule
			then    func()
			code    codes.Code
			outcome admin.Outcome
		}{
			{rule{Status: codes.ResourceExhausted}, nil, codes.ResourceExhausted, admin.Fault},
			{rule{Status: codes.DataLoss, FailAfterTokens: 3}, nil, codes.DataLoss, admin.Fault},
			{rule{Error: 503}, nil, codes.Internal, admin.Fault},
			{rule{CutAfterTokens: at(0)}, nil, codes.Aborted, admin.Fault},
			{rule{DropAfterTokens: at(0)}, nil, codes.Unavailable, admin.Fault},
			{rule{StallAfterTokens: at(0)}, func() { server.ReleaseStalls() }, codes.OK, admin.Finished},
			{rule{StallAfterTokens: at(0)}, func() { abort(t.Context(), t, server) }, codes.Aborted, admin.Aborted},
		} {
			server.Reset()
			server.Script(fault.rule)
			ended := make(chan error, 1)
			client := server.Client()
			go func() {
				_, err := client.Embed(t.Context(), scheduler.EmbedRequest{InputIDs: ids("a"), RequestID: "r"})
				ended <- err
			}()
			if fault.then != nil {
				server.WaitFor(admin.Counts{Stalled: 1})
				fault.then()
			}
			if err := <-ended; status.Code(err) != fault.code {
				t.Errorf("%+v gave %v (%v)", fault.rule, err, status.Code(err))
			}
			expectOutcomes(t, server, fault.outcome)
		}
	})
}

func TestABadRuleFailsOnlyItsSubtest(t *testing.T) {
	shared := schedulertest.Fake(t)
	expectFailure(t, func(t testing.TB) { shared.For(t).Script(rule{Error: 200}) }, "error must be from 400 to 599")
	if said, err := say(t, shared.Client()); said != "abcdefghi" {
		t.Errorf("afterwards the server said %q, %v", said, err)
	}
}

func TestTheFakeRefusesWhatNeedsTheRealServer(t *testing.T) {
	for want, test := range map[string]func(testing.TB){
		"does not take --protocol": func(t testing.TB) { schedulertest.FakeWith(t, with("--protocol", "vllm")) },
		"does not take -script":    func(t testing.TB) { schedulertest.FakeWith(t, with("-script", "a")) },
		"--workers must be":        func(t testing.TB) { schedulertest.FakeWith(t, with("--workers", "0")) },
		"--script missing.json":    func(t testing.TB) { schedulertest.FakeWith(t, with("--script", "missing.json")) },
		"must be at least 1":       func(t testing.TB) { schedulertest.FakeWith(t, with("--max-running-requests", "0")) },
		"both --tls-cert":          func(t testing.TB) { schedulertest.FakeWith(t, with("--tls-key", "a")) },
		"PID needs a process":      func(t testing.TB) { schedulertest.Fake(t).PID() },
		"Log needs a process":      func(t testing.TB) { schedulertest.Fake(t).Log() },
		"no HTTP port":             func(t testing.TB) { schedulertest.Fake(t).HTTPURL() },
	} {
		expectFailure(t, test, want)
	}
	_, err := schedulertest.Fake(t).Admin.UpdateWeightsFromFolder(t.Context(), "a", "")
	if status.Code(err) != codes.FailedPrecondition || !strings.Contains(err.Error(), "UpdateWeightsFromFolder needs a model") {
		t.Errorf("an update gave %v", err)
	}
}
