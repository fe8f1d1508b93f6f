// Command gateway serves OpenAI's chat and embeddings API over pools of workers.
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
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/chat"
	"example.com/sglang-scheduler/bindings/golang/pool"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/text"
)

const (
	maxBodyBytes = 4 << 20
	patience     = time.Minute // It bounds each wait for a slow caller, and for the workers at the start.
)

type object = map[string]any

type gateway struct {
	chat  *chat.Client
	embed *text.Client // Nil if there is no such model.
}

func main() {
	listen := flag.String("listen", "127.0.0.1:8080", "where to serve; there is no authentication")
	chatWorkers := flag.String("chat", "127.0.0.1:30000", `the workers of the model "chat", with commas between`)
	embedWorkers := flag.String("embed", "", `the workers of the model "embed", if there is one`)
	flag.Parse()

	g := gateway{chat: must(chat.NewClient(connect(*chatWorkers)))}
	if *embedWorkers != "" {
		g.embed = connect(*embedWorkers)
	}
	listener := must(net.Listen("tcp", *listen))
	fmt.Printf("ready http://%s/v1\n", listener.Addr())
	server := http.Server{Handler: g.routes(), ReadTimeout: patience}
	log.Fatal(server.Serve(listener))
}

// connect returns one client for all the workers of a model.
func connect(targets string) *text.Client {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	workers := must(pool.Dial(ctx, strings.Split(targets, ",")))
	return must(text.NewClientOn(ctx, workers))
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func (g gateway) routes() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("POST /v1/chat/completions", endpoint(g.completions))
	mux.Handle("POST /v1/embeddings", endpoint(g.embeddings))
	mux.Handle("/", endpoint(func(context.Context, http.ResponseWriter, []byte) error {
		return status.Error(codes.NotFound, "only POST /v1/chat/completions and POST /v1/embeddings are served")
	}))
	return http.NewCrossOriginProtection().Handler(mux)
}

// An endpoint answers a body. Its context ends when the caller leaves, which frees the worker.
type endpoint func(ctx context.Context, w http.ResponseWriter, body []byte) error

func (e endpoint) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBodyBytes))
	code := http.StatusBadRequest
	if err == nil {
		err = e(r.Context(), w, body)
		code = scheduler.HTTPStatus(err)
	} else if errors.As(err, new(*http.MaxBytesError)) {
		code = http.StatusRequestEntityTooLarge
	}
	if err != nil {
		respond(w, code, problem(code, err))
	}
}

// problem returns OpenAI's form of an error. What a worker says of its own faults goes only to the log.
func problem(code int, err error) object {
	kind, message := "invalid_request_error", status.Convert(err).Message()
	if code >= http.StatusInternalServerError {
		log.Printf("%q", err)
		kind, message = "server_error", "the worker failed"
	} else if code == http.StatusTooManyRequests { // The pool's own words hold the workers' addresses.
		kind, message = "rate_limit_error", "the workers are full"
	}
	return object{"error": object{"type": kind, "message": message, "param": nil, "code": nil}}
}

func respond(w http.ResponseWriter, code int, value any) error {
	data, err := json.Marshal(value)
	if err == nil {
		w.Header().Set("Content-Type", "application/json")
		http.NewResponseController(w).SetWriteDeadline(time.Now().Add(patience))
		w.WriteHeader(code)
		w.Write(data)
	}
	return err
}
