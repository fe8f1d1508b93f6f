package scheduler_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

func TestAStreamCutShortIsAnErrorThatHoldsWhatArrived(t *testing.T) {
	client := serve(t, testserver.Respond(testserver.Complete(0, 1, 9), testserver.Chunk(1, 5), testserver.Chunk(1, 6)))
	request := scheduler.Request{InputIDs: prompt, N: 2}
	_, streamErr := drain(t, client, request)
	result, generateErr := client.Generate(t.Context(), request)

	equal(t, "result", result, nil)
	for _, err := range []error{streamErr, generateErr} {
		equal(t, "message", as[*scheduler.ProtocolError](t, err).Message, "the stream ended with samples [1] unfinished")
		equal(t, "partial", as[*scheduler.IncompleteStreamError](t, err).Partial.Completions, []scheduler.Completion{
			{Index: 0, TokenIDs: []uint32{9}, FinishReason: "length"},
			{Index: 1, TokenIDs: []uint32{5, 6}},
		})
	}
}

func TestAnEmptyStreamIsNoSuccess(t *testing.T) {
	_, err := serve(t, testserver.Respond()).Generate(t.Context(), scheduler.Request{InputIDs: prompt})
	equal(t, "partial", as[*scheduler.IncompleteStreamError](t, err).Partial.Completions, []scheduler.Completion{{}})
}

func TestAStatusAfterChunksKeepsItsCodeAndDetails(t *testing.T) {
	failure, err := status.New(codes.FailedPrecondition, "no token fits").WithDetails(&sglangpb.AbortRequest{})
	if err != nil {
		t.Fatal(err)
	}
	client := serve(t, func(_ *sglangpb.GenerateRequest, stream testserver.Stream) error {
		testserver.Send(stream, testserver.Chunk(0, 1))
		return failure.Err()
	})
	events, err := drain(t, client, scheduler.Request{InputIDs: prompt})

	equal(t, "events", len(events), 1)
	equal(t, "text", as[*scheduler.ServerError](t, err).Error(), "scheduler: FailedPrecondition: no token fits")
	equal(t, "code when wrapped", status.Code(fmt.Errorf("outer: %w", err)), codes.FailedPrecondition)
	equal(t, "details", len(status.Convert(err).Details()), 1)
	equal(t, "taken for a long prompt", errors.As(err, new(*scheduler.ContextLengthError)), false)
}

func inBand(httpStatus, message string) testserver.Handler {
	return testserver.Respond(&sglangpb.GenerateResponse{Response: &sglangpb.GenerateResponse_Error{
		Error: &sglangpb.GenerateError{HttpStatusCode: httpStatus, Message: message},
	}})
}

func TestAnInBandErrorGetsAStatusCode(t *testing.T) {
	for httpStatus, code := range map[string]codes.Code{
		"400": codes.InvalidArgument, "404": codes.NotFound, "408": codes.DeadlineExceeded,
		"429": codes.ResourceExhausted, "500": codes.Internal, "503": codes.Unavailable, "": codes.Internal,
	} {
		_, err := serve(t, inBand(httpStatus, "broken")).Generate(t.Context(), scheduler.Request{InputIDs: prompt})
		equal(t, "code of "+httpStatus, status.Code(err), code)
		equal(t, "message", as[*scheduler.ServerError](t, err).Message, "broken")
	}
}

func TestALongPromptIsATypedErrorInEveryWording(t *testing.T) {
	for _, message := range []string{
		"tokenized.input_ids: the prompt has 17 tokens, but the limit is 15",
		"Input length (17 tokens) exceeds the maximum allowed length (16 tokens). Use a shorter input.",
		"The input (17 tokens) is longer than the model's context length (16 tokens).",
		"The decoder prompt (length 17) is longer than the maximum model length of 16.",
		"This model's maximum context length is 16 tokens. However, your request has 17 input tokens.",
	} {
		asStatus := func(*sglangpb.GenerateRequest, testserver.Stream) error {
			return status.Error(codes.InvalidArgument, message)
		}
		for _, handler := range []testserver.Handler{asStatus, inBand("400", message)} {
			_, err := drain(t, serve(t, handler), scheduler.Request{InputIDs: prompt})
			tooLong := as[*scheduler.ContextLengthError](t, err)
			equal(t, "numbers", [2]int{tooLong.PromptTokens, tooLong.Limit}, [2]int{17, 15})
			equal(t, "message", as[*scheduler.ServerError](t, err).Message, message)
			equal(t, "code", status.Code(err), codes.InvalidArgument)
		}
	}
}

func TestBrokenRulesAreProtocolErrors(t *testing.T) {
	damaged := func(damage func(*sglangpb.GenerateStreamChunk)) responses {
		chunk := testserver.Chunk(0, 1, 2)
		damage(chunk.GetChunk())
		return responses{chunk}
	}
	for want, script := range map[string]responses{
		"sample 2, but N is 2":   {testserver.Chunk(2, 1)},
		"sample 0 after its end": {testserver.Complete(0, 0), testserver.Complete(0, 0)},
		"sample 1 after its end": {testserver.Complete(0, 0), testserver.Complete(1, 0), testserver.Chunk(1, 1)},
		"5 tokens, but only 2":   {testserver.Chunk(0, 1), testserver.Complete(0, 5, 5)},
		"are missing":            damaged(func(c *sglangpb.GenerateStreamChunk) { c.OutputLogprobs = nil }),
		"belong to other tokens": damaged(func(c *sglangpb.GenerateStreamChunk) { c.OutputLogprobs = testserver.Logprobs(1, 3) }),
		"2 ids, 0 values":        damaged(func(c *sglangpb.GenerateStreamChunk) { c.OutputLogprobs.TokenLogprobs = nil }),
		"1 top rows": damaged(func(c *sglangpb.GenerateStreamChunk) {
			c.OutputLogprobs.TopLogprobs = []*sglangpb.TopLogProbs{row(1, 0)}
		}),
		"1 requested rows": damaged(func(c *sglangpb.GenerateStreamChunk) {
			c.OutputLogprobs.TokenIdsLogprobs = []*sglangpb.TopLogProbs{row(1, 0)}
		}),
		"a row of logprobs holds 1 ids and 0 values": damaged(func(c *sglangpb.GenerateStreamChunk) {
			c.OutputLogprobs.TopLogprobs = []*sglangpb.TopLogProbs{row(1, 0), {TokenIds: []uint32{1}}}
		}),
		"prompt logprobs hold 2 ids": damaged(func(c *sglangpb.GenerateStreamChunk) {
			c.InputLogprobs = &sglangpb.InputLogProbs{TokenIds: prompt}
		}),
	} {
		t.Run(want, func(t *testing.T) {
			_, err := drain(t, serve(t, testserver.Respond(script...)), scheduler.Request{InputIDs: prompt, N: 2, Logprobs: true})
			if message := as[*scheduler.ProtocolError](t, err).Message; !strings.Contains(message, want) {
				t.Errorf("got %q", message)
			}
		})
	}
}

func TestAServerThatIgnoresTokenIDsLogprobIsFoundOut(t *testing.T) {
	client := serve(t, testserver.Count)
	for _, limit := range []int{0, 1} {
		_, err := client.Generate(t.Context(), scheduler.Request{InputIDs: prompt, MaxNewTokens: &limit, TokenIDsLogprob: []uint32{7}})
		equal(t, "option", as[*scheduler.UnsupportedError](t, err).Option, "TokenIDsLogprob")
	}
}
