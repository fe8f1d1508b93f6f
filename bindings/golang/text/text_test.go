package text_test

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/structpb"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/text"
)

const red, green, blue, gray, pad, eos = testserver.Red, testserver.Green, testserver.Blue, testserver.Gray, testserver.Pad, testserver.EOS

func dial(t *testing.T, tokenizerless bool, handler testserver.Handler, options ...text.Option) *text.Client {
	worker := testserver.Worker{OnGenerate: handler, OnServerInfo: func() (*sglangpb.GetServerInfoResponse, error) {
		args, err := structpb.NewStruct(map[string]any{"skip_tokenizer_init": tokenizerless})
		return &sglangpb.GetServerInfoResponse{ServerArgs: args}, err
	}}
	address := testserver.Serve(t, testserver.TokenizerServer(worker, testserver.TokenizerArchive(testserver.TokenizerFiles())))
	client, err := text.Dial(t.Context(), "grpc://"+address, options...)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { client.Close() })
	return client
}

func stream(t *testing.T, client *text.Client, request scheduler.Request) (deltas []string, result *text.Result) {
	for event, err := range client.Stream(t.Context(), "hi", request) {
		if err != nil {
			t.Fatal(err)
		}
		deltas, result = append(deltas, event.Text), event.Result
	}
	return deltas, result
}

func TestOnlyTheChosenSpecialTokensAreKept(t *testing.T) {
	plain := dial(t, false, testserver.Say(red, 0xCE, pad, eos, green, eos))
	for want, client := range map[string]*text.Client{
		"red\uFFFD green":          plain,
		"red\uFFFD<pad> green":     plain.Keeping(pad, green),
		"red\uFFFD<pad></s> green": plain.Keeping(pad).Keeping(eos),
	} {
		deltas, result := stream(t, client, scheduler.Request{})
		if got := result.Completions[0].Text; got != want || strings.Join(deltas, "") != want {
			t.Errorf("got %q and %q, want %q", deltas, got, want)
		}
	}
}

func TestTextIsHeldBackOnlyWhileItMightBeAStop(t *testing.T) {
	for _, c := range []struct {
		ids  []uint32
		stop []string
		want string // the deltas, joined by |
	}{
		{[]uint32{red, green, blue}, []string{" green blue"}, "red|||"},
		{[]uint32{red, green, blue}, []string{"blue", "een bl"}, "red| gr||"},
		{[]uint32{red, green, blue, gray}, []string{" grayish"}, "red| green| blue|| gray"},
		{[]uint32{'a', 0xCE, 0x94, 'b'}, []string{"Δc"}, "a|||Δb|"},
		{[]uint32{'a', 0xCE, 0x94, 'b'}, []string{"Δb"}, "a||||"},
		{[]uint32{'a', pad, 'b'}, []string{"ab"}, "||ab|"},
		{[]uint32{'a', pad, 'b'}, []string{"<pad>"}, "a|||"},
		{[]uint32{0xFF, 0xFF, 0xF0, 0x9F}, nil, "\uFFFD|\uFFFD|||\uFFFD"},
	} {
		deltas, result := stream(t, dial(t, false, testserver.Say(c.ids...)), scheduler.Request{Stop: c.stop})
		if got := strings.Join(deltas, "|"); got != c.want || result.Completions[0].Text != strings.Join(deltas, "") {
			t.Errorf("stop %q: got %q and %q, want %q", c.stop, got, result.Completions[0].Text, c.want)
		}
	}
}

func TestAStopTokenLeavesTheTextButNotTheIDs(t *testing.T) {
	ids := []uint32{'a', pad, eos}
	_, result := stream(t, dial(t, false, testserver.Say(ids...), text.WithSpecialTokens()), scheduler.Request{})
	if got := result.Completions[0]; got.Text != "a<pad>" || !slices.Equal(got.TokenIDs, ids) {
		t.Errorf("got %+v", got)
	}
}

func TestTheEOSThatEndsAConstraintIsTrimmedDespiteIgnoreEOS(t *testing.T) {
	end := testserver.Complete(0, 2, red, eos)
	end.GetComplete().FinishReason = "stop"
	client := dial(t, false, testserver.Respond(testserver.Chunk(0, red, eos), end), text.WithSpecialTokens())
	if _, result := stream(t, client, scheduler.Request{Regex: "red", IgnoreEOS: true}); result.Completions[0].Text != "red" {
		t.Errorf("got %q", result.Completions[0].Text)
	}
}

func TestAMatchedTokenIsTrimmedOnlyIfItIsAStopToken(t *testing.T) {
	end := testserver.Complete(0, 2, red, green)
	end.GetComplete().FinishReason = "stop"
	end.GetComplete().MatchedStop = &sglangpb.GenerateComplete_MatchedTokenId{MatchedTokenId: green}
	client := dial(t, false, testserver.Respond(testserver.Chunk(0, red, green), end))
	for want, stops := range map[string][]uint32{"red": {green}, "red green": nil} {
		if _, result := stream(t, client, scheduler.Request{StopTokenIDs: stops}); result.Completions[0].Text != want {
			t.Errorf("got %q, want %q", result.Completions[0].Text, want)
		}
	}
}

func TestTheClientStopsSamplesForAServerWithoutATokenizer(t *testing.T) {
	cancelled := make(chan struct{})
	client := dial(t, true, func(request *sglangpb.GenerateRequest, stream testserver.Stream) error {
		defer close(cancelled)
		if len(request.GetSamplingParams().GetStop()) > 0 {
			return status.Error(codes.InvalidArgument, "no tokenizer")
		}
		testserver.Send(stream, testserver.Chunk(1, red, green), testserver.Chunk(1, blue, gray), testserver.Chunk(1, red),
			testserver.Chunk(0, gray), testserver.Complete(0, 1, gray))
		<-stream.Context().Done()
		return nil
	})
	_, result := stream(t, client, scheduler.Request{N: 2, Stop: []string{"een bl"}, Logprobs: true})
	<-cancelled
	cut := result.Completions[1]
	if cut.Text != "red gr" || cut.FinishReason != "stop" || cut.MatchedStop != "een bl" ||
		!slices.Equal(cut.TokenIDs, []uint32{red, green, blue}) || len(cut.Logprobs) != 3 ||
		result.Completions[0].Text != " gray" || result.Usage.CompletionTokens != 4 || result.RequestID == "" {
		t.Errorf("got %+v", result)
	}
}

func TestAStopInTheClientKeepsThePromptsLogprobsOrSaysThatNoneCame(t *testing.T) {
	scored := testserver.Chunk(0, red)
	scored.GetChunk().InputLogprobs = &sglangpb.InputLogProbs{
		TokenIds: []uint32{'h', 'i'}, TokenLogprobs: []*sglangpb.InputTokenLogProb{{}, {Value: scheduler.Ptr[float32](-2)}},
	}
	generate := func(first *sglangpb.GenerateResponse) (*text.Result, error) {
		client := dial(t, true, func(_ *sglangpb.GenerateRequest, stream testserver.Stream) error {
			testserver.Send(stream, first, testserver.Chunk(0, green), testserver.Chunk(0, blue))
			<-stream.Context().Done()
			return nil
		})
		return client.Generate(t.Context(), "hi", scheduler.Request{Stop: []string{"een"}, PromptLogprobs: true})
	}
	result, err := generate(scored)
	if err != nil || result.Completions[0].Text != "red gr" || len(result.PromptLogprobs) != 2 || *result.PromptLogprobs[1].Logprob != -2 {
		t.Errorf("got %+v, %v", result, err)
	}
	_, err = generate(testserver.Chunk(0, red))
	if refusal := new(scheduler.UnsupportedError); !errors.As(err, &refusal) || refusal.Option != "PromptLogprobs" {
		t.Errorf("got %v", err)
	}
}

func TestBadRequestsAreRefused(t *testing.T) {
	client := dial(t, true, testserver.Say(red))
	for _, c := range []struct {
		prompt  string
		request scheduler.Request
		want    error
	}{
		{"", scheduler.Request{}, scheduler.ErrInvalidRequest},
		{"\xff", scheduler.Request{}, scheduler.ErrInvalidRequest},
		{"a", scheduler.Request{InputIDs: []uint32{1}}, scheduler.ErrInvalidRequest},
		{"a", scheduler.Request{Stop: []string{""}}, scheduler.ErrInvalidRequest},
		{"a", scheduler.Request{Stop: []string{"b"}, HiddenStates: true}, errors.ErrUnsupported},
	} {
		if _, err := client.Generate(t.Context(), c.prompt, c.request); !errors.Is(err, c.want) {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}

func TestAServerThatSendsNoTokenizerIsExplained(t *testing.T) {
	_, err := text.Dial(t.Context(), testserver.Serve(t, testserver.Worker{}.Server()))
	if status.Code(err) != codes.Unimplemented || !strings.Contains(err.Error(), "WithTokenizer") {
		t.Errorf("got %v", err)
	}
}

func TestAPromptGetsNoSecondBOS(t *testing.T) {
	const adds = `"post_processor": {"type": "TemplateProcessing", "special_tokens": {"<pad>": {"ids": [260]}, "</s>": {"ids": [261]}},
		"single": [{"SpecialToken": {"id": "<pad>"}}, {"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "</s>"}}]}`
	for _, c := range []struct {
		processor, prompt string
		want              []uint32
	}{
		{adds, "a", []uint32{pad, 'a', eos}},
		{adds, "<pad>a", []uint32{pad, 'a', eos}},
		{adds, "a<pad>", []uint32{pad, 'a', pad, eos}},
		{adds, "<pad><pad>", []uint32{pad, pad, eos}},
		{`"post_processor": null`, "<pad><pad>", []uint32{pad, pad}},
	} {
		files := testserver.TokenizerFiles()
		files["tokenizer.json"] = strings.Replace(files["tokenizer.json"], `"post_processor": null`, c.processor, 1)
		files["tokenizer_config.json"] = `{"bos_token": "<pad>"}`
		worker := testserver.Worker{OnGenerate: func(request *sglangpb.GenerateRequest, stream testserver.Stream) error {
			if got := request.Tokenized.InputIds; !slices.Equal(got, c.want) {
				t.Errorf("%q: got %v, want %v", c.prompt, got, c.want)
			}
			return testserver.Say(red)(request, stream)
		}}
		client, err := text.Dial(t.Context(), testserver.Serve(t, testserver.TokenizerServer(worker, testserver.TokenizerArchive(files))))
		if err == nil {
			_, err = client.Generate(t.Context(), c.prompt, scheduler.Request{})
			client.Close()
		}
		if err != nil {
			t.Error(err)
		}
	}
}
