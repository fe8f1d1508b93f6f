package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/chat"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

func (g gateway) completions(ctx context.Context, w http.ResponseWriter, body []byte) error {
	request, err := chat.ParseOpenAIRequest(body)
	if err != nil {
		return err
	}
	if request.Model != "chat" {
		return status.Errorf(codes.NotFound, "there is no chat model %.80q", request.Model)
	}
	// Escaping keeps a caller from forging the end of a turn.
	conversation := request.Conversation.Escape(g.chat.Tokenizer())
	response := g.chat.NewOpenAIResponse(request)
	started := false
	for event, err := range g.chat.StreamReply(ctx, conversation, request.Options, chat.WithToolChoice(request.ToolChoice)) {
		if err == nil && event.Completion != nil && event.Completion.FinishReason == "abort" {
			err = status.Error(codes.Unavailable, "the worker aborted the reply")
		}
		switch {
		case err != nil && started: // The status has been sent, so the stream ends in the error.
			send(w, problem(scheduler.HTTPStatus(err), err))
			return nil
		case err != nil:
			return err
		case request.Stream:
			started = true
			for _, chunk := range response.Chunks(event) {
				send(w, chunk)
			}
		case event.Result != nil:
			return respond(w, http.StatusOK, response.Whole(event.Result))
		}
	}
	fmt.Fprint(w, "data: [DONE]\n\n")
	return nil
}

// send writes one server-sent event. If that fails or takes too long, the request's context ends.
func send(w http.ResponseWriter, value any) {
	w.Header().Set("Content-Type", "text/event-stream")
	data, _ := json.Marshal(value) // These values always have a JSON form.
	controller := http.NewResponseController(w)
	controller.SetWriteDeadline(time.Now().Add(patience))
	fmt.Fprintf(w, "data: %s\n\n", data)
	controller.Flush()
}
