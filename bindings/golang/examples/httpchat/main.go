// Command httpchat is an HTTP service that streams a worker's replies as plain text.
//
//	curl -N 127.0.0.1:8080/chat --json '{"messages": [{"role": "user", "content": "Hello"}]}'
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/chat"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

const maxBodyBytes = 1 << 20

func main() {
	target := flag.String("target", "127.0.0.1:30000", "the worker's address")
	listen := flag.String("listen", "127.0.0.1:8080", "where to serve; there is no authentication")
	flag.Parse()

	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	client, err := chat.Dial(ctx, *target)
	cancel()
	if err != nil {
		log.Fatal(err)
	}
	listener, err := net.Listen("tcp", *listen)
	if err != nil {
		log.Fatal(err)
	}
	mux := http.NewServeMux()
	mux.Handle("POST /chat", service{client})
	server := http.Server{Handler: http.NewCrossOriginProtection().Handler(mux), ReadHeaderTimeout: 10 * time.Second}
	fmt.Printf("ready http://%s/chat\n", listener.Addr())
	log.Fatal(server.Serve(listener))
}

type service struct{ client *chat.Client }

func (s service) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	conversation, options, err := s.parse(http.MaxBytesReader(w, r.Body, maxBodyBytes))
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	// A reply can quote its prompt, so no browser may take it for HTML.
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("X-Content-Type-Options", "nosniff")

	// The request's context ends when the caller hangs up, which frees the work on the worker.
	started := false
	for event, err := range s.client.Stream(r.Context(), conversation, options) {
		if err == nil && event.Completion != nil && event.Completion.FinishReason == "abort" {
			err = errors.New("the worker aborted the reply")
		}
		if err != nil {
			fail(w, err, started)
			return
		}
		started = true
		io.WriteString(w, event.Text)
		http.NewResponseController(w).Flush()
	}
}

func (s service) parse(body io.Reader) (conversation chat.Conversation, options scheduler.Request, err error) {
	var given struct {
		Messages    []struct{ Role, Content string }
		MaxTokens   *uint16 `json:"max_tokens"`
		Temperature *float64
		Stop        []string
	}
	decoder := json.NewDecoder(body)
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&given); err != nil {
		return conversation, options, err
	}
	for _, message := range given.Messages {
		// Both fields go into the prompt, where neither may forge the end of a turn.
		if !slices.Contains([]string{"system", "user", "assistant"}, message.Role) {
			return conversation, options, fmt.Errorf("role must be system, user or assistant, got %q", message.Role)
		}
		content := s.client.Tokenizer().Escape(message.Content)
		conversation.Messages = append(conversation.Messages, chat.Message{Role: message.Role, Content: content})
	}
	options = scheduler.Request{Temperature: given.Temperature, Stop: given.Stop}
	if given.MaxTokens != nil {
		options.MaxNewTokens = scheduler.Ptr(int(*given.MaxTokens))
	}
	return conversation, options, nil
}

func fail(w http.ResponseWriter, err error, started bool) {
	switch {
	case started: // Breaking the connection keeps a cut reply from looking whole.
		log.Print(err)
		panic(http.ErrAbortHandler)
	case errors.Is(err, scheduler.ErrInvalidRequest) || status.Code(err) == codes.InvalidArgument:
		http.Error(w, err.Error(), http.StatusBadRequest)
	default:
		log.Print(err)
		http.Error(w, "the worker failed", http.StatusBadGateway)
	}
}
