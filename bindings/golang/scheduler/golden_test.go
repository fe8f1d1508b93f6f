package scheduler_test

import (
	"bytes"
	"cmp"
	"encoding/json"
	"os"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// tests/golden/README.md describes the fields. The Python client must pass the same cases.
type goldenCase struct {
	Name, Call string
	Arguments  map[string]any
	Extensions []any
	Protocol   scheduler.Protocol
	Answers    map[string]json.RawMessage
	Request    json.RawMessage
	goldenScript
	Calls                 []goldenScript
	Events, Result, Error any
}

// A goldenScript is the answer to a call whose request holds When.
type goldenScript struct {
	When    json.RawMessage
	Replies []json.RawMessage
	Status  struct {
		Code    codes.Code
		Message string
	}
}

type goldenArguments struct {
	scheduler.Request
	Repeat       int
	Continuation []uint32
	Dimensions   int
	After        uint64
}

func TestGolden(t *testing.T) {
	var golden struct {
		Version int
		Cases   []goldenCase
	}
	text, err := os.ReadFile("../../../tests/golden/streams.json")
	check(t, err)
	check(t, json.Unmarshal(text, &golden))
	if golden.Version != 2 || len(golden.Cases) == 0 {
		t.Fatalf("version %d with %d cases", golden.Version, len(golden.Cases))
	}
	for _, each := range golden.Cases {
		t.Run(each.Name, each.run)
	}
}

func (c goldenCase) run(t *testing.T) {
	method, request, reply := c.rpc()
	requests := make(chan []byte, 8)
	answers := testserver.Answers{method: {Requests: requests, Choose: func(wire []byte) testserver.Answer {
		return c.scriptFor(t, received(t, wire, request)).answer(t, reply)
	}}}
	schema := schemas[c.protocol()]
	for name, text := range c.Answers {
		kind := map[string]proto.Message{"GetModelInfo": schema.model, "GetServerInfo": schema.info}[name]
		answers[name] = saying(t, kind, string(text))
	}
	if c.Extensions != nil {
		info, err := testserver.Extensions(c.Extensions...)()
		check(t, err)
		answers["GetServerInfo"] = testserver.Answer{Replies: []proto.Message{info}}
	}

	got := c.outcome(t, dial(t, testserver.Serve(t, answers.Server()), scheduler.WithProtocol(c.protocol())))
	equal(t, "outcome", canonical(t, got), canonical(t, object{"events": c.Events, "result": c.Result, "error": c.Error}))

	if c.Request != nil {
		if len(requests) != 1 {
			t.Fatalf("%d requests arrived", len(requests))
		}
		wantRequest(t, <-requests, parse(t, proto.Clone(request), string(c.Request)))
	}
}

func (c goldenCase) protocol() scheduler.Protocol { return cmp.Or(c.Protocol, scheduler.SGLang) }

func (c goldenCase) scriptFor(t *testing.T, request proto.Message) goldenScript {
	for _, script := range c.Calls {
		merged := proto.Clone(request)
		if script.When != nil {
			proto.Merge(merged, parse(t, request.ProtoReflect().New().Interface(), string(script.When)))
		}
		if proto.Equal(merged, request) {
			return script
		}
	}
	return c.goldenScript
}

func (s goldenScript) answer(t *testing.T, kind proto.Message) testserver.Answer {
	answer := testserver.Answer{Status: status.Error(s.Status.Code, s.Status.Message)}
	for _, text := range s.Replies {
		answer.Replies = append(answer.Replies, parse(t, proto.Clone(kind), string(text)))
	}
	return answer
}

func (c goldenCase) rpc() (method string, request, reply proto.Message) {
	schema := schemas[c.protocol()]
	switch c.Call {
	case "embed":
		return "Embed", &sglangpb.EmbedRequest{}, &sglangpb.EmbedResponse{}
	case "health":
		return "HealthCheck", &sglangpb.HealthCheckRequest{}, &sglangpb.HealthCheckResponse{}
	case "model_info":
		return "GetModelInfo", &sglangpb.GetModelInfoRequest{}, schema.model
	case "kv_events":
		return "SubscribeKvEvents", &sglangpb.SubscribeKvEventsRequest{}, &sglangpb.KvEventBatch{}
	}
	if c.Protocol == scheduler.VLLMNative && c.Call == "stream" {
		return "GenerateStream", schema.request, schema.reply
	}
	return "Generate", schema.request, schema.reply
}

// arguments relies on Go's names being Python's without underscores: encoding/json ignores case.
func (c goldenCase) arguments(t *testing.T) (arguments goldenArguments) {
	renamed := object{}
	for name, value := range c.Arguments {
		renamed[strings.ReplaceAll(name, "_", "")] = value
	}
	text, err := json.Marshal(renamed)
	check(t, err)
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	check(t, decoder.Decode(&arguments))
	arguments.InputIDs = slices.Repeat(arguments.InputIDs, max(arguments.Repeat, 1))
	return arguments
}

// outcome makes the call, and returns its events, and its result or error.
func (c goldenCase) outcome(t *testing.T, client *scheduler.Client) object {
	var events []any
	result, err := c.perform(t, client, &events)
	if err != nil {
		return object{"events": events, "error": describeError(err)}
	}
	return object{"events": events, "result": result}
}

func (c goldenCase) perform(t *testing.T, client *scheduler.Client, events *[]any) (any, error) {
	ctx, arguments := t.Context(), c.arguments(t)
	switch c.Call {
	case "generate":
		result, err := client.Generate(ctx, arguments.Request)
		return describeResult(result), err
	case "stream":
		var result *scheduler.Result
		yielded, err := drain(t, client, arguments.Request)
		for _, event := range yielded {
			*events, result = append(*events, describeEvent(event)...), event.Result
		}
		return describeResult(result), err
	case "score":
		score, err := client.Score(ctx, arguments.Request, arguments.Continuation)
		tokens := each(score.Tokens, func(token scheduler.TokenLogprob) any { return []any{token.TokenID, token.Logprob} })
		return object{"logprob": score.Logprob, "tokens": tokens, "is_greedy": score.IsGreedy}, err
	case "embed":
		return client.Embed(ctx, scheduler.EmbedRequest{InputIDs: arguments.InputIDs, Dimensions: arguments.Dimensions})
	case "health":
		health, err := client.Health(ctx)
		return object{"healthy": health.Healthy, "message": health.Message}, err
	case "model_info":
		info, err := client.ModelInfo(ctx)
		if info.VocabSize == 0 && info.EOSTokenIDs == nil && info.BOSTokenID == -1 {
			known := object{"model_path": info.ModelPath} // Python has None for each of those.
			if info.MaxContextLength > 0 {
				known["max_context_length"] = info.MaxContextLength
			}
			return known, err
		}
		return object{
			"model_path": info.ModelPath, "vocab_size": info.VocabSize, "max_context_length": info.MaxContextLength,
			"eos_token_ids": info.EOSTokenIDs, "bos_token_id": info.BOSTokenID,
		}, err
	case "protocol":
		return client.Protocol(ctx)
	case "server_info":
		info, err := client.ServerInfo(ctx)
		return object{"version": info.Version, "server_type": info.ServerType, "is_paused": info.IsPaused}, err
	case "loads":
		loads, err := client.Loads(ctx)
		return each(loads, func(load scheduler.Load) any { return []int{load.Rank, load.RunningRequests, load.WaitingRequests} }), err
	case "abort":
		return client.Abort(ctx, arguments.RequestID)
	case "flush_cache":
		return client.FlushCache(ctx, 0)
	case "list_loras":
		adapters, err := client.ListLoRAs(ctx)
		return object{"count": len(adapters)}, err
	case "kv_events":
		for batch, err := range client.KVEvents(ctx, arguments.After) {
			if err != nil {
				return nil, err
			}
			*events = append(*events, object{"sequence": batch.Sequence, "changes": each(batch.Events, describeChange)})
		}
		return nil, nil
	}
	panic("unknown call " + c.Call)
}
