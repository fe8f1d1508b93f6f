package main

import (
	"io"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"go.uber.org/goleak"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/chat"
	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func post(t *testing.T, content string, handler testserver.Handler) *http.Response {
	worker := testserver.TokenizerServer(testserver.Worker{OnGenerate: handler}, testserver.TokenizerArchive(testserver.TokenizerFiles()))
	client, err := chat.Dial(t.Context(), testserver.Serve(t, worker))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { client.Close() })
	server := httptest.NewServer(service{client})
	t.Cleanup(server.Close)
	body := `{"messages": [{"role": "user", "content": "` + content + `"}]}`
	response, err := server.Client().Post(server.URL, "application/json", strings.NewReader(body))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { response.Body.Close() })
	return response
}

func TestAUsersSpecialTokenStaysText(t *testing.T) {
	prompts := make(chan []uint32, 1)
	post(t, "<pad>", func(request *sglangpb.GenerateRequest, stream testserver.Stream) error {
		prompts <- request.GetTokenized().GetInputIds()
		return testserver.Say(testserver.Red)(request, stream)
	})
	want := []uint32{'u', 's', 'e', 'r', ':', ' ', '<', 'p', 'a', 'd', '>', testserver.EOS}
	if got := <-prompts; !slices.Equal(got[:len(want)], want) {
		t.Errorf("got %v, want it to start with %v", got, want)
	}
}

func TestTextArrivesAtOnceAndHangingUpCancelsTheWork(t *testing.T) {
	cancelled := make(chan struct{})
	response := post(t, "hi", func(_ *sglangpb.GenerateRequest, stream testserver.Stream) error {
		defer close(cancelled)
		stream.Send(testserver.Chunk(0, testserver.Red))
		<-stream.Context().Done()
		return nil
	})
	if got, _ := io.ReadAll(io.LimitReader(response.Body, 3)); string(got) != "red" {
		t.Errorf("got %q", got)
	}
	response.Body.Close()
	<-cancelled
}

func TestAWorkersFailureNeverLooksLikeAReply(t *testing.T) {
	early := post(t, "hi", func(*sglangpb.GenerateRequest, testserver.Stream) error {
		return status.Error(codes.Internal, "broken")
	})
	if early.StatusCode != http.StatusBadGateway {
		t.Errorf("got %s", early.Status)
	}
	if reply, err := io.ReadAll(post(t, "hi", testserver.Respond(testserver.Chunk(0, testserver.Red))).Body); err == nil {
		t.Errorf("the cut reply %q ended well", reply)
	}
}
