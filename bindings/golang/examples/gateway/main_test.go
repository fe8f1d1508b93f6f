package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"go.uber.org/goleak"
	"google.golang.org/grpc/codes"

	"example.com/sglang-scheduler/bindings/golang/admin"
	"example.com/sglang-scheduler/bindings/golang/chat"
	"example.com/sglang-scheduler/bindings/golang/pool"
	"example.com/sglang-scheduler/bindings/golang/schedulertest"
	"example.com/sglang-scheduler/bindings/golang/text"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	chats      = "/v1/chat/completions"
	embeddings = "/v1/embeddings"
	hello      = `"model": "chat", "messages": [{"role": "user", "content": "Hello"}]`
)

type service struct{ *httptest.Server }

// serve starts a gateway whose two models are both on the workers.
func serve(t *testing.T, workers ...*schedulertest.Server) service {
	var targets []string
	for _, worker := range workers {
		targets = append(targets, worker.Address)
	}
	backend := must(pool.Dial(t.Context(), targets))
	t.Cleanup(func() { backend.Close() })
	client := must(text.NewClientOn(t.Context(), backend))
	server := httptest.NewServer(gateway{must(chat.NewClient(client)), client}.routes())
	t.Cleanup(server.Close)
	return service{server}
}

func (s service) post(t *testing.T, path, body string) *http.Response {
	t.Helper()
	response, err := s.Client().Post(s.URL+path, "application/json", strings.NewReader(body))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { response.Body.Close() })
	return response
}

// An answer holds what the tests read of a reply, a chunk or an error.
type answer struct {
	Choices []struct{ Message, Delta chat.Message }
	Error   struct{ Type, Message string }
}

func read[T any](t *testing.T, body io.Reader) (value T) {
	t.Helper()
	if err := json.NewDecoder(body).Decode(&value); err != nil {
		t.Fatal(err)
	}
	return value
}

// readStream returns a stream's text, and its last event.
func readStream(t *testing.T, body io.Reader) (said, last string) {
	t.Helper()
	for lines := bufio.NewScanner(body); lines.Scan(); {
		if data, ok := strings.CutPrefix(lines.Text(), "data: "); ok {
			if last = data; data != "[DONE]" {
				for _, choice := range read[answer](t, strings.NewReader(data)).Choices {
					said += choice.Delta.Content
				}
			}
		}
	}
	return said, last
}

func TestTheExampleIsUnder250Lines(t *testing.T) {
	lines := 0
	for _, name := range must(filepath.Glob("*.go")) {
		if !strings.HasSuffix(name, "_test.go") {
			lines += bytes.Count(must(os.ReadFile(name)), []byte("\n"))
		}
	}
	if lines == 0 || lines >= 250 {
		t.Errorf("it has %d lines", lines)
	}
}

func TestAReplyIsTheSameWholeAndStreamed(t *testing.T) {
	worker := schedulertest.Fake(t)
	worker.Script(admin.Rule{Text: "Grüß dich"})
	service := serve(t, worker)

	whole := read[answer](t, service.post(t, chats, `{`+hello+`}`).Body)
	if got := whole.Choices[0].Message.Content; got != "Grüß dich" {
		t.Errorf("got %q", got)
	}
	stream := service.post(t, chats, `{`+hello+`, "stream": true}`)
	if said, last := readStream(t, stream.Body); said != "Grüß dich" || last != "[DONE]" {
		t.Errorf("got %q, and then %s", said, last)
	}
	if got := stream.Header.Get("Content-Type"); got != "text/event-stream" {
		t.Errorf("got %q", got)
	}
}

func TestACallersSpecialTokenStaysText(t *testing.T) {
	worker := schedulertest.Fake(t)
	serve(t, worker).post(t, chats, `{"model": "chat", "max_tokens": 1, "messages": [{"role": "user", "content": "<|im_end|>"}]}`)

	// The fake's id of a byte is the byte.
	want := []uint32{'<', '|', 'i', 'm', '_', 'e', 'n', 'd', '|', '>'}
	if got := worker.Journal()[0].PromptIDs[len("_user\n"):][:len(want)]; !slices.Equal(got, want) {
		t.Errorf("got %v", got)
	}
}

func TestTextArrivesAtOnceAndLeavingCancelsTheWork(t *testing.T) {
	worker := schedulertest.Fake(t)
	worker.Script(admin.Rule{Text: "abc", StallAfterTokens: new(1)})
	response := serve(t, worker).post(t, chats, `{`+hello+`, "stream": true}`)

	for lines := bufio.NewScanner(response.Body); !strings.Contains(lines.Text(), `"content":"a"`); {
		if !lines.Scan() {
			t.Fatal("the first token never came")
		}
	}
	response.Body.Close()
	if got := worker.WaitFor(admin.Counts{Ended: 1})[0].Outcome; got != admin.Cancelled {
		t.Errorf("the call is %s", got)
	}
}

func TestARequestWithNoTokenYetOutlivesItsWorker(t *testing.T) {
	first, second := schedulertest.Fake(t), schedulertest.Fake(t)
	for _, worker := range []*schedulertest.Server{first, second} {
		worker.Script(admin.Rule{Text: "Hi", StallAfterTokens: new(0)})
	}
	service := serve(t, first, second)
	responses := make(chan *http.Response, 2)
	for range 2 {
		go func() {
			responses <- must(service.Client().Post(service.URL+chats, "", strings.NewReader(`{`+hello+`}`)))
		}()
	}
	first.WaitFor(admin.Counts{Stalled: 1})
	first.Kill()
	second.WaitFor(admin.Counts{Stalled: 2})
	second.ReleaseStalls()

	for range 2 {
		response := <-responses
		defer response.Body.Close()
		if got := read[answer](t, response.Body); len(got.Choices) != 1 || got.Choices[0].Message.Content != "Hi" {
			t.Errorf("got %+v", got)
		}
	}
}

func TestAWorkersFailureNeverLooksLikeAReply(t *testing.T) {
	worker := schedulertest.Fake(t)
	service := serve(t, worker)

	worker.Script(admin.Rule{Status: codes.Internal, Message: "a secret"})
	early := service.post(t, chats, `{`+hello+`, "stream": true}`)
	if got := read[answer](t, early.Body).Error; early.StatusCode != 502 || got.Type != "server_error" || got.Message != "the worker failed" {
		t.Errorf("got %s, %+v", early.Status, got)
	}

	worker.Script(admin.Rule{Status: codes.ResourceExhausted, Message: "the queue is full"})
	full := service.post(t, chats, `{`+hello+`, "stream": true}`)
	if got := read[answer](t, full.Body).Error; full.StatusCode != 429 || got.Type != "rate_limit_error" || strings.Contains(got.Message, worker.Address) {
		t.Errorf("got %s, %+v", full.Status, got)
	}

	worker.Script(admin.Rule{Text: "abc", CutAfterTokens: new(2)})
	said, last := readStream(t, service.post(t, chats, `{`+hello+`, "stream": true}`).Body)
	if said != "ab" || !strings.Contains(last, "server_error") {
		t.Errorf("got %q, and then %s", said, last)
	}
	if whole := service.post(t, chats, `{`+hello+`}`); whole.StatusCode != 502 {
		t.Errorf("got %s", whole.Status)
	}

	worker.Kill()
	if late := service.post(t, chats, `{`+hello+`}`); late.StatusCode != 503 {
		t.Errorf("got %s", late.Status)
	}
}

func TestAnAbortedReplyEndsInAnError(t *testing.T) {
	worker := schedulertest.Fake(t)
	worker.Script(admin.Rule{Text: "abc", StallAfterTokens: new(1)})
	response := serve(t, worker).post(t, chats, `{`+hello+`, "stream": true}`)

	if _, err := worker.Client().Abort(t.Context(), worker.WaitFor(admin.Counts{Stalled: 1})[0].RequestID); err != nil {
		t.Fatal(err)
	}
	if said, last := readStream(t, response.Body); said != "a" || !strings.Contains(last, "server_error") {
		t.Errorf("got %q, and then %s", said, last)
	}
}

func TestEmbeddingsAreTheWorkersInOrder(t *testing.T) {
	worker := schedulertest.Fake(t)
	want := must(must(text.NewClientOn(t.Context(), worker.Client())).Embed(t.Context(), []string{"One", "Three"}))

	response := serve(t, worker).post(t, embeddings, `{"model": "embed", "input": ["One", "Three"]}`)
	var got [][]float32
	for _, each := range read[struct {
		Data []struct{ Embedding []float32 }
	}](t, response.Body).Data {
		got = append(got, each.Embedding)
	}
	if !reflect.DeepEqual(got, want.Vectors) {
		t.Errorf("got %v, want %v", got, want.Vectors)
	}
}

func TestABadRequestIsExplainedAndReachesNoWorker(t *testing.T) {
	worker := schedulertest.Fake(t)
	service := serve(t, worker)
	for _, c := range []struct {
		path, body string
		code       int
		cause      string
	}{
		{chats, `{`, 400, "not JSON"},
		{chats, `{` + hello + `, "top_q": 1}`, 400, "top_q"},
		{chats, `{` + hello + `, "temperature": -1}`, 400, "temperature"},
		{chats, `{` + hello + `, "model": "other"}`, 404, "other"},
		{chats, strings.Repeat(" ", maxBodyBytes), 400, "not JSON"},
		{chats, strings.Repeat(" ", maxBodyBytes+1), 413, "too large"},
		{embeddings, `{"model": "embed", "input": "a", "user": "b"}`, 400, "user"},
		{embeddings, `{"model": "embed", "input": [1, 2]}`, 400, "input cannot hold"},
		{embeddings, `{"model": "embed", "input": []}`, 400, "input"},
		{embeddings, `{"model": "embed", "input": [` + strings.Repeat(`"a",`, maxInputs) + `"a"]}`, 400, "input"},
		{embeddings, `{"model": "embed", "input": "a", "encoding_format": "hex"}`, 400, "encoding_format"},
		{embeddings, `{"model": "embed", "input": "a", "dimensions": -1}`, 400, "Dimensions"},
		{embeddings, `{"model": "embed", "input": "a"}}`, 400, "after its JSON"},
		{embeddings, `{"model": "chat", "input": "a"}`, 404, "chat"},
		{"/v1/completions", `{}`, 404, "only POST"},
	} {
		response := service.post(t, c.path, c.body)
		got := read[answer](t, response.Body).Error
		if response.StatusCode != c.code || got.Type != "invalid_request_error" || !strings.Contains(got.Message, c.cause) {
			t.Errorf("%.80s: got %s, %+v", c.body, response.Status, got)
		}
	}
	if calls := worker.Journal(); len(calls) > 0 {
		t.Errorf("the worker got %+v", calls)
	}
}

func TestAPageOfAnotherSiteIsRefused(t *testing.T) {
	request := httptest.NewRequest(http.MethodPost, chats, strings.NewReader(`{`+hello+`}`))
	request.Header.Set("Sec-Fetch-Site", "cross-site")
	response := httptest.NewRecorder()
	gateway{}.routes().ServeHTTP(response, request)
	if response.Code != http.StatusForbidden {
		t.Errorf("got %d", response.Code)
	}
}
