//go:build realserver

package schedulertest_test

import (
	"archive/zip"
	"bytes"
	"encoding/json"
	"net"
	"reflect"
	"testing"

	"example.com/sglang-scheduler/bindings/golang/admin"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/schedulertest"
)

func init() {
	workers["real"] = schedulertest.StartWith
}

func TestStartPassesFlagsAndStopsItsServer(t *testing.T) {
	var address string
	t.Run("vllm", func(t *testing.T) {
		server := schedulertest.Start(t, "--protocol", "vllm")
		address = server.Address
		server.Script(admin.Rule{Tokens: ids("ab")})
		client := server.Client()
		said := must(client.Generate(t.Context(), scheduler.Request{InputIDs: ids("hi")})).Completions[0].TokenIDs
		if protocol := must(client.Protocol(t.Context())); protocol != scheduler.VLLM || spell(said) != "ab" {
			t.Errorf("%s said %v", protocol, said)
		}
	})
	listener, err := net.Listen("tcp", address)
	if err != nil {
		t.Fatalf("the server still holds its port: %v", err)
	}
	listener.Close()
}

func TestTheFakeHasTheRealTokenizer(t *testing.T) {
	real, fake := tokenizerFiles(t, schedulertest.Start(t)), tokenizerFiles(t, schedulertest.Fake(t))
	for _, name := range []string{"tokenizer.json", "tokenizer_config.json"} {
		if real[name] == nil || !reflect.DeepEqual(real[name], fake[name]) {
			t.Errorf("%s differs:\nreal %v\nfake %v", name, real[name], fake[name])
		}
	}
}

func tokenizerFiles(t *testing.T, server *schedulertest.Server) map[string]any {
	data, files := must(server.Client().TokenizerArchive(t.Context())), map[string]any{}
	for _, member := range must(zip.NewReader(bytes.NewReader(data), int64(len(data)))).File {
		var content any
		if json.NewDecoder(must(member.Open())).Decode(&content) == nil {
			files[member.Name] = content
		}
	}
	return files
}

func TestStartGivesItsClientsTheKey(t *testing.T) {
	server := schedulertest.Start(t, "--api-key", "sesame")
	server.Script(admin.Rule{Tokens: ids("ab")})
	if said := must(server.Client().Generate(t.Context(), scheduler.Request{InputIDs: ids("hi")})); spell(said.Completions[0].TokenIDs) != "ab" {
		t.Errorf("got %+v", said)
	}
	if _, err := server.Client(scheduler.WithAPIKey("")).ModelInfo(t.Context()); err == nil {
		t.Error("the server wants no key")
	}
}
