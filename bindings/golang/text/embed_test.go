package text_test

import (
	"context"
	"errors"
	"maps"
	"math"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/pool"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/text"
)

type embedder = func(context.Context, *sglangpb.EmbedRequest) ([]float32, error)

func countTokens(_ context.Context, request *sglangpb.EmbedRequest) ([]float32, error) {
	return []float32{float32(len(request.Tokenized.InputIds))}, nil
}

// encoderServer has a tokenizer with a token for each byte, and further files beside that.
func encoderServer(labels int32, embed embedder, further map[string]string) *grpc.Server {
	files := testserver.TokenizerFiles()
	maps.Copy(files, further)
	worker := testserver.Worker{
		OnEmbed: embed, OnServerInfo: testserver.Extensions("sampling_seed"), Model: &sglangpb.GetModelInfoResponse{NumLabels: labels},
	}
	return testserver.TokenizerServer(worker, testserver.TokenizerArchive(files))
}

func dialEncoder(t *testing.T, labels int32, embed embedder, further map[string]string, options ...scheduler.Option) *text.Client {
	address := testserver.Serve(t, encoderServer(labels, embed, further))
	client, err := text.Dial(t.Context(), address, text.WithProtocol(scheduler.SGLang), text.WithClientOptions(options...))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { client.Close() })
	return client
}

func TestABatchKeepsItsOrderAndRuns32AtATime(t *testing.T) {
	var running, arrived atomic.Int32
	full := make(chan struct{})
	client := dialEncoder(t, 0, func(ctx context.Context, request *sglangpb.EmbedRequest) ([]float32, error) {
		defer running.Add(-1)
		if now := running.Add(1); now > 32 {
			t.Errorf("%d inputs ran at once", now)
		}
		if arrived.Add(1) == 32 {
			close(full)
		}
		<-full
		return countTokens(ctx, request)
	}, nil)
	var texts []string
	for length := 1; length <= 100; length++ {
		texts = append(texts, strings.Repeat("a", length))
	}
	got, err := client.Embed(t.Context(), texts)
	if err != nil || len(got.Vectors) != 100 || got.PromptTokens != 5050 {
		t.Fatal(got, err)
	}
	for i, vector := range got.Vectors {
		if vector[0] != float32(i+1) {
			t.Errorf("vector %d is %v", i, vector)
		}
	}
}

func TestOneFailureEndsABatchAndNamesItsInput(t *testing.T) {
	client := dialEncoder(t, 0, func(ctx context.Context, _ *sglangpb.EmbedRequest) ([]float32, error) {
		<-ctx.Done()
		return nil, ctx.Err()
	}, nil)
	for _, bad := range []string{"", "\xff"} {
		_, err := client.Embed(t.Context(), []string{"a", "b", bad})
		if status.Code(err) != codes.InvalidArgument || !strings.Contains(err.Error(), "input 2") {
			t.Errorf("%q gave %v", bad, err)
		}
	}
}

func TestClientOptionsTurnRetriesOff(t *testing.T) {
	var calls atomic.Int32
	client := dialEncoder(t, 0, func(context.Context, *sglangpb.EmbedRequest) ([]float32, error) {
		calls.Add(1)
		return nil, status.Error(codes.Unavailable, "restarting")
	}, nil, scheduler.WithMaxRetries(0))
	if _, err := client.EmbedIDs(t.Context(), [][]uint32{{1}}); status.Code(err) != codes.Unavailable || calls.Load() != 1 {
		t.Errorf("got %v after %d calls", err, calls.Load())
	}
}

func TestSentenceSettingsAreFollowedOrRefused(t *testing.T) {
	const prompts, config = "config_sentence_transformers.json", "sentence_bert_config.json"
	client := dialEncoder(t, 0, countTokens, map[string]string{prompts: `{"prompts": {"q": "Q: "}, "default_prompt_name": "q"}`})
	if got, err := client.Embed(t.Context(), []string{"a"}); err != nil || got.PromptTokens != len("Q: a") {
		t.Error(got, err)
	}
	for want, files := range map[string]map[string]string{
		"default_prompt_name":     {prompts: `{"default_prompt_name": "absent"}`},
		"add_special_tokens":      {config: `{"processing_kwargs": {"text": {"add_special_tokens": false, "max_length": 9}}}`},
		"modality_config.message": {config: `{"modality_config": {"message": {"format": "flat"}}}`},
	} {
		client := dialEncoder(t, 0, countTokens, files)
		if _, err := client.Embed(t.Context(), []string{"a"}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want a refusal of %s", err, want)
		}
		if _, err := client.EmbedIDs(t.Context(), [][]uint32{{1}}); err != nil {
			t.Error(err)
		}
	}
}

func TestOneScoreIsASigmoidAndTiesKeepTheirOrder(t *testing.T) {
	client := dialEncoder(t, 1, countTokens, nil)
	verdicts, err := client.Classify(t.Context(), []string{"ab"})
	if err != nil || verdicts[0].Label != "LABEL_0" || math.Abs(verdicts[0].Probabilities["LABEL_0"]-1/(1+math.Exp(-2))) > 1e-12 {
		t.Error(verdicts, err)
	}
	ranked, err := client.Rerank(t.Context(), "q", []string{"a", "bb", "c"})
	if want := []text.Ranked{{Index: 1, Document: "bb", Score: 3}, {Index: 0, Document: "a", Score: 2}, {Index: 2, Document: "c", Score: 2}}; !slices.Equal(ranked, want) {
		t.Error(ranked, err)
	}
}

func TestTheWrongKindOfModelIsRefused(t *testing.T) {
	if _, err := dialEncoder(t, 0, countTokens, nil).Classify(t.Context(), []string{"a"}); !errors.Is(err, errors.ErrUnsupported) {
		t.Error("Classify without labels:", err)
	}
	if _, err := dialEncoder(t, 2, countTokens, nil).Rerank(t.Context(), "q", []string{"a"}); !errors.Is(err, errors.ErrUnsupported) {
		t.Error("Rerank with two labels:", err)
	}
}

func TestAScoreThatIsNoNumberIsAnError(t *testing.T) {
	for _, score := range []float64{math.NaN(), math.Inf(1)} {
		client := dialEncoder(t, 1, func(context.Context, *sglangpb.EmbedRequest) ([]float32, error) {
			return []float32{float32(score)}, nil
		}, nil)
		_, classified := client.Classify(t.Context(), []string{"a"})
		_, ranked := client.Rerank(t.Context(), "q", []string{"a"})
		if !errors.As(classified, new(*scheduler.ProtocolError)) || !errors.As(ranked, new(*scheduler.ProtocolError)) {
			t.Errorf("%v gave %v and %v", score, classified, ranked)
		}
	}
}

func TestRerankGoesByTheAnswerWhereNoLabelsAreReported(t *testing.T) {
	if ranked, err := dialEncoder(t, 0, countTokens, nil).Rerank(t.Context(), "q", []string{"a"}); err != nil || ranked[0].Score != 2 {
		t.Error(ranked, err)
	}
	vectors := dialEncoder(t, 0, func(context.Context, *sglangpb.EmbedRequest) ([]float32, error) { return []float32{1, 2}, nil }, nil)
	if _, err := vectors.Rerank(t.Context(), "q", []string{"a"}); !errors.Is(err, errors.ErrUnsupported) {
		t.Error(err)
	}
}

func TestAClassifierInAPoolFailsOver(t *testing.T) {
	full := func(context.Context, *sglangpb.EmbedRequest) ([]float32, error) {
		return nil, status.Error(codes.ResourceExhausted, "full")
	}
	targets := []string{testserver.Serve(t, encoderServer(1, full, nil)), testserver.Serve(t, encoderServer(1, countTokens, nil))}
	workers, err := pool.Dial(t.Context(), targets, pool.WithClientOptions(scheduler.WithProtocol(scheduler.SGLang)))
	if err != nil {
		t.Fatal(err)
	}
	defer workers.Close()
	client, err := text.NewClientOn(t.Context(), workers)
	if err != nil {
		t.Fatal(err)
	}
	if ranked, err := client.Rerank(t.Context(), "q", []string{"a", "bb"}); err != nil || ranked[0].Document != "bb" {
		t.Error(ranked, err)
	}
	if verdicts, err := client.Classify(t.Context(), []string{"a", "bb"}); err != nil || verdicts[1].Scores[0] != 2 {
		t.Error(verdicts, err)
	}
}
