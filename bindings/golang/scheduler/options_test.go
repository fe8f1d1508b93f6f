package scheduler_test

import (
	"cmp"
	"encoding/json"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/text"
	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

// tests/golden/README.md describes the table. The Python client must pass the same rows.
type optionTable struct {
	Version  int
	Prompt   []uint32
	Servers  map[string]object
	Models   map[string]struct{ Info, Folder, Archive object }
	Defaults map[string]object
	Replies  map[string][]object
	Rows     []optionRow
}

type optionRow struct {
	Name, Only string
	Prompt     []uint32
	Options    object
	Outcomes   map[string]*optionOutcome
}

type optionOutcome struct {
	// Sent is an object, or a list with one for each call.
	Sent                     any
	Result                   object
	Client, Refused, Invalid string
	Go                       *optionOutcome
}

func (o *optionOutcome) calls() []any {
	if list, isList := o.Sent.([]any); isList || o.Sent == nil {
		return list
	}
	return []any{o.Sent}
}

func readOptionTable(t *testing.T) (table optionTable) {
	data, err := os.ReadFile("../../../tests/golden/options.json")
	check(t, err)
	check(t, json.Unmarshal(data, &table))
	table.Rows = slices.DeleteFunc(table.Rows, func(row optionRow) bool { return cmp.Or(row.Only, "go") != "go" })
	for name := range table.Servers {
		if strings.HasPrefix(name, "sglang-http") { // Only Python speaks it.
			delete(table.Servers, name)
		}
	}
	if table.Version != 3 || len(table.Rows) == 0 || len(table.Servers) == 0 {
		t.Fatalf("version %d with %d rows and %d servers", table.Version, len(table.Rows), len(table.Servers))
	}
	return table
}

func TestGoldenOptionsHaveARowForEveryField(t *testing.T) {
	table := readOptionTable(t)
	for _, field := range reflect.VisibleFields(reflect.TypeFor[scheduler.Request]()) {
		if !slices.ContainsFunc(table.Rows, func(row optionRow) bool {
			return !reflect.ValueOf(row.request(t, table.Prompt)).FieldByIndex(field.Index).IsZero()
		}) {
			t.Errorf("no row of options.json sets %s", field.Name)
		}
	}
}

func TestGoldenOptionsHaveAServerForEveryProtocol(t *testing.T) {
	_, err := scheduler.Dial("127.0.0.1:0", scheduler.WithProtocol("?"))
	_, listed, _ := strings.Cut(err.Error(), "must be ")
	listed, _, _ = strings.Cut(listed, ", got")
	for _, protocol := range strings.Split(strings.Replace(listed, " or ", ", ", 1), ", ") {
		if _, ok := readOptionTable(t).Servers[protocol]; !ok {
			t.Errorf("options.json has no server for %q", protocol)
		}
	}
}

func TestHTTPIsRefusedByName(t *testing.T) {
	_, byTarget := scheduler.Dial("http://127.0.0.1:0")
	_, byName := scheduler.Dial("127.0.0.1:0", scheduler.WithProtocol("sglang-http"))
	for _, err := range []error{byTarget, byName} {
		if err == nil || !strings.Contains(err.Error(), "speaks only gRPC") {
			t.Errorf("got %v", err)
		}
	}
}

func TestGoldenOptions(t *testing.T) {
	table := readOptionTable(t)
	words, err := tokenizer.Load("../../../tests/golden/tokenizer.json")
	check(t, err)
	for name := range table.Servers {
		t.Run(name, func(t *testing.T) {
			recorder, replier := table.serve(t, name, nil, words), table.serve(t, name, lookUpServer(t, table.Replies, name), words)
			for _, row := range table.Rows {
				t.Run(row.Name, func(t *testing.T) {
					want := lookUpServer(t, row.Outcomes, name)
					want = cmp.Or(want.Go, want)
					server := recorder
					if want.Result != nil {
						server = replier
					}
					server.run(t, row.request(t, table.Prompt), want)
				})
			}
		})
	}
}

// An optionServer is one of the table's servers, with a client of each package.
type optionServer struct {
	protocol scheduler.Protocol
	defaults object
	requests chan []byte
	// No call is answered before all have arrived, since the first failure would cancel the others.
	arrivals atomic.Pointer[barrier]
	tokens   *scheduler.Client
	text     *text.Client
}

// serve starts a server that sends replies, or else ends each call with FAILED_PRECONDITION.
func (table optionTable) serve(t *testing.T, name string, replies []object, words *tokenizer.Tokenizer) *optionServer {
	protocol, _, _ := strings.Cut(name, "/")
	s := &optionServer{
		protocol: scheduler.Protocol(protocol), defaults: lookUpServer(t, table.Defaults, name), requests: make(chan []byte, 8),
	}
	var generate testserver.Answer
	for _, reply := range replies {
		generate.Replies = append(generate.Replies, messageOf(t, schemas[s.protocol].reply, reply))
	}
	if replies == nil {
		generate.Status = status.Error(codes.FailedPrecondition, "the request has arrived")
	}
	held := testserver.Answer{Requests: s.requests, Choose: func([]byte) testserver.Answer {
		s.arrivals.Load().wait()
		return generate
	}}
	answers := testserver.Answers{"Generate": held, "GenerateStream": held}
	if info := table.Servers[name]; info != nil {
		answers["GetServerInfo"] = replying(messageOf(t, schemas[s.protocol].info, info))
	}
	model, folder := lookUpServer(t, table.Models, name), t.TempDir()
	if model.Info != nil {
		pathField := cmp.Or(map[scheduler.Protocol]string{scheduler.VLLMNative: "model_id"}[s.protocol], "model_path")
		answers["GetModelInfo"] = replying(messageOf(t, schemas[s.protocol].model, patched(model.Info, object{pathField: folder})))
	}
	if model.Folder != nil {
		check(t, os.WriteFile(filepath.Join(folder, "config.json"), []byte(jsonText(t, model.Folder)), 0o600))
	}
	if model.Archive != nil {
		pieces := testserver.TokenizerArchive(map[string]string{"config.json": jsonText(t, model.Archive)})
		answers["GetTokenizer"] = replying(pieces[0], pieces[1])
	}
	conn := testserver.Connect(t, testserver.Serve(t, answers.Server()))
	s.tokens = scheduler.NewClient(conn, scheduler.WithProtocol(s.protocol))
	var err error
	s.text, err = text.NewClient(t.Context(), conn, text.WithProtocol(s.protocol), text.WithTokenizer(words))
	check(t, err)
	return s
}

func (s *optionServer) run(t *testing.T, request scheduler.Request, want *optionOutcome) {
	var got object
	s.arrivals.Store(newBarrier(len(want.calls())))
	result, err := s.text.Generate(t.Context(), "", request)
	if err == nil {
		got = describeSample(result.Completions[0].Completion, result.PromptLogprobs)
		got["text"] = result.Completions[0].Text
	}
	s.compare(t, got, err, want)

	if request.Stop != nil && (want.Client != "" || want.Refused == "stop") {
		return // Package scheduler has no tokenizer to match stop strings with.
	}
	s.arrivals.Store(newBarrier(len(want.calls())))
	events, err := drain(t, s.tokens, request)
	if err == nil {
		result := events[len(events)-1].Result
		got = describeSample(result.Completions[0], result.PromptLogprobs)
	}
	s.compare(t, got, err, want)
}

func (s *optionServer) compare(t *testing.T, got object, err error, want *optionOutcome) {
	t.Helper()
	var requests [][]byte
	for len(s.requests) > 0 {
		requests = append(requests, <-s.requests)
	}
	names := func(text, option string) bool { return strings.Contains(strings.ToLower(text), goName(option)) }
	switch {
	case want.Refused != "":
		refusal := as[*scheduler.UnsupportedError](t, err)
		equal(t, err.Error(), names(refusal.Option, want.Refused) && refusal.Protocol == s.protocol, true)
	case want.Invalid != "":
		if !errors.Is(err, scheduler.ErrInvalidRequest) || !names(err.Error(), want.Invalid) {
			t.Errorf("got %v, want an invalid %s", err, want.Invalid)
		}
	case want.Result == nil:
		equal(t, "code", as[*scheduler.ServerError](t, err).Code, codes.FailedPrecondition)
	default:
		check(t, err)
		for key, value := range want.Result {
			equal(t, key, jsonText(t, got[key]), jsonText(t, value))
		}
	}
	var wanted []proto.Message
	for _, changes := range want.calls() {
		wanted = append(wanted, messageOf(t, schemas[s.protocol].request, patched(s.defaults, changes.(object))))
	}
	wantRequests(t, requests, wanted)
}

func describeSample(sample scheduler.Completion, prompt []scheduler.PromptLogprob) object {
	return object{
		"token_ids":       append([]uint32{}, sample.TokenIDs...),
		"prompt_logprobs": each(prompt, func(token scheduler.PromptLogprob) any { return token.Logprob }),
		"top": each(sample.Logprobs, func(token scheduler.TokenLogprob) any {
			return each(token.Top, func(candidate scheduler.Candidate) any { return candidate.TokenID })
		}),
	}
}

// goName turns the table's name for an option into Go's, apart from its case.
func goName(option string) string {
	return strings.ReplaceAll(strings.ReplaceAll(option, "request_fields", "extra"), "_", "")
}

func (row optionRow) request(t *testing.T, prompt []uint32) scheduler.Request {
	fields := object{}
	for name, value := range row.Options {
		if name == "max_new_tokens" && value == nil {
			value = scheduler.UntilContextFull
		}
		fields[goName(name)] = value
	}
	if row.Prompt != nil {
		prompt = row.Prompt
	}
	request := scheduler.Request{InputIDs: prompt}
	decoder := json.NewDecoder(strings.NewReader(jsonText(t, fields)))
	decoder.DisallowUnknownFields()
	check(t, decoder.Decode(&request))
	return request
}

// lookUpServer returns the entry that names the server, or else its protocol, or else "*".
func lookUpServer[V any](t *testing.T, entries map[string]V, server string) V {
	protocol, _, _ := strings.Cut(server, "/")
	for _, name := range []string{server, protocol, "*"} {
		for names, entry := range entries {
			if slices.Contains(strings.Fields(names), name) {
				return entry
			}
		}
	}
	t.Fatalf("nothing covers %s", server)
	panic("unreachable")
}

// patched merges changes into a copy of base. A null stays, and protobuf's JSON reads it as unset.
func patched(base, changes object) object {
	merged := object{}
	maps.Copy(merged, base)
	for key, value := range changes {
		if inner, ok := base[key].(object); ok && value != nil {
			value = patched(inner, value.(object))
		}
		merged[key] = value
	}
	return merged
}

func messageOf(t *testing.T, kind proto.Message, fields object) proto.Message {
	return parse(t, kind.ProtoReflect().New().Interface(), jsonText(t, fields))
}

func jsonText(t *testing.T, value any) string {
	data, err := json.Marshal(value)
	check(t, err)
	return string(data)
}
