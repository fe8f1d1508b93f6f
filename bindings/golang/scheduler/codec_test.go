package scheduler

import (
	"context"
	"errors"
	"go/parser"
	"go/token"
	"iter"
	"net"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"example.com/sglang-scheduler/bindings/golang/internal/dialect"
)

// wordCodec speaks a protocol that shares no name or message with smg's. The request is the prompt's
// text, each reply is one word, and an empty word ends the sample. It has no token ids.
type wordCodec struct{ codec }

func (wordCodec) encodeGenerate(_ *link, g *generation) (generateCall, error) {
	return generateWith("Continue", wrapperspb.String(g.Text), func(word *wrapperspb.StringValue) (update, bool, error) {
		if word.Value == "" {
			return update{finish: &finish{reason: "stop"}}, true, nil
		}
		return update{text: word.Value}, true, nil
	}), nil
}

func (wordCodec) modelInfo(ctx context.Context, l *link) (ModelInfo, error) {
	name, err := unary[wrapperspb.StringValue](ctx, l, "Name", wrapperspb.String(""))
	return ModelInfo{ServedModelName: name.GetValue()}, err
}

// serveWords says the prompt's words backwards.
func serveWords(_ any, stream grpc.ServerStream) error {
	var prompt wrapperspb.StringValue
	if err := stream.RecvMsg(&prompt); err != nil {
		return err
	}
	if method, _ := grpc.MethodFromServerStream(stream); method == "/words.Words/Name" {
		return stream.SendMsg(wrapperspb.String("backwards"))
	}
	for _, word := range slices.Backward(append([]string{""}, strings.Fields(prompt.Value)...)) {
		if err := stream.SendMsg(wrapperspb.String(word)); err != nil {
			return err
		}
	}
	return nil
}

func wordClient(t *testing.T) *Client {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer(grpc.WaitForHandlers(true), grpc.UnknownServiceHandler(serveWords))
	go server.Serve(listener)
	t.Cleanup(server.Stop)
	client, err := Dial(listener.Addr().String())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { client.Close() })
	words := &dialect.Dialect{Name: "words", Service: "words.Words", TakesText: true, Lacks: []string{"Seed"}}
	client.linked.Store(&link{Dialect: words, codec: wordCodec{}, conn: client.conn})
	return client
}

func TestAProtocolOfTextAloneNeedsOnlyACodecAndADialect(t *testing.T) {
	client := wordClient(t)
	var texts []string
	var result *Result
	err := client.run(t.Context(), generation{Request: Request{Text: "one two three"}, streamed: true}, func(event Event) bool {
		texts, result = append(texts, event.Text), event.Result
		return true
	})
	if err != nil || !slices.Equal(texts, []string{"three", "two", "one", ""}) || result.Completions[0].FinishReason != "stop" {
		t.Errorf("got %q, %+v and %v", texts, result, err)
	}
	if info, err := client.ModelInfo(t.Context()); err != nil || info.ServedModelName != "backwards" {
		t.Errorf("got %+v and %v", info, err)
	}
	_, err = client.Generate(t.Context(), Request{InputIDs: []uint32{1}, Seed: Ptr(1)})
	if refusal := new(UnsupportedError); !errors.As(err, &refusal) || refusal.Option != "Seed" || refusal.Protocol != "words" {
		t.Errorf("got %v", err)
	}
}

// updatesCodec answers Generate with fixed updates.
type updatesCodec struct {
	codec
	updates []update
}

func (c updatesCodec) encodeGenerate(*link, *generation) (generateCall, error) {
	return func(context.Context, *link) iter.Seq2[update, error] {
		return func(yield func(update, error) bool) {
			for _, u := range c.updates {
				if !yield(u, nil) {
					return
				}
			}
		}
	}, nil
}

func TestATextPromptIsScoredUnderTheServersIDs(t *testing.T) {
	scores := []PromptLogprob{{TokenID: 7}, {TokenID: 8, Logprob: Ptr(-1.0)}}
	client := NewClient(nil)
	client.linked.Store(&link{Dialect: &dialect.Dialect{TakesText: true}, codec: updatesCodec{updates: []update{
		{text: "end", promptLogprobs: slices.Clone(scores), finish: &finish{reason: "length"}},
	}}})
	var result *Result
	var texts []string
	err := client.run(t.Context(), generation{Request: Request{PromptLogprobsFrom: 1, Text: "a b"}}, func(event Event) bool {
		texts, result = append(texts, event.Text), event.Result
		return true
	})
	if err != nil || !reflect.DeepEqual(result.PromptLogprobs, scores[1:]) || !slices.Equal(texts, []string{"end"}) {
		t.Errorf("got %q, %+v and %v", texts, result, err)
	}
}

func TestATextPromptIsSentOrRefusedByEveryProtocol(t *testing.T) {
	for protocol := range codecs {
		conn := &cannedConn{}
		err := NewClient(conn, WithProtocol(protocol)).run(t.Context(), generation{Request: Request{Text: "the prompt"}}, nil)
		if isSent := strings.Contains(string(conn.request), "the prompt"); isSent != (protocol == SGLangAPIV1 || protocol == VLLMNative) || isSent == errors.Is(err, errors.ErrUnsupported) {
			t.Errorf("%s: sent %q and got %v", protocol, conn.request, err)
		}
	}
}

func TestOnlyAProtocolsOwnCodecImportsItsMessages(t *testing.T) {
	// Request.Extra is SGLang's message, and detection has to read SGLang's reply before it has a codec.
	mayImport := map[string]string{
		"codec_sglang": "/gen/sglang", "codec_vllm": "/gen/vllm", "codec_smg": "/gen/sglang",
		"request.go": "/gen/sglang", "detect.go": "/gen/sglang",
	}
	names, _ := filepath.Glob("*.go")
	if !slices.Contains(names, "codec.go") {
		t.Fatalf("found only %v", names)
	}
	for _, name := range slices.DeleteFunc(names, func(name string) bool { return strings.HasSuffix(name, "_test.go") }) {
		file, err := parser.ParseFile(token.NewFileSet(), name, nil, parser.ImportsOnly)
		if err != nil {
			t.Fatal(err)
		}
		for _, imported := range file.Imports {
			isAllowed := !strings.Contains(imported.Path.Value, "/gen/")
			for prefix, stubs := range mayImport {
				isAllowed = isAllowed || strings.HasPrefix(name, prefix) && strings.Contains(imported.Path.Value, stubs)
			}
			if !isAllowed {
				t.Errorf("%s imports %s", name, imported.Path.Value)
			}
		}
	}
}
