package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"net/http"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/chat"
	"example.com/sglang-scheduler/bindings/golang/text"
)

const maxInputs = 2048

func (g gateway) embeddings(ctx context.Context, w http.ResponseWriter, body []byte) error {
	request := struct {
		Model      string       `json:"model"`
		Input      chat.Strings `json:"input"`
		Dimensions int          `json:"dimensions"`
		Format     string       `json:"encoding_format"`
	}{Format: "float"}
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.DisallowUnknownFields()
	var mismatch *json.UnmarshalTypeError
	switch err := decoder.Decode(&request); {
	case errors.As(err, &mismatch):
		return status.Errorf(codes.InvalidArgument, "%s cannot hold this %.80s", cmp.Or(mismatch.Field, "the body"), mismatch.Value)
	case err != nil:
		return status.Error(codes.InvalidArgument, err.Error())
	case !json.Valid(body):
		return status.Error(codes.InvalidArgument, "the body goes on after its JSON")
	case request.Model != "embed" || g.embed == nil:
		return status.Errorf(codes.NotFound, "there is no embedding model %.80q", request.Model)
	case len(request.Input) == 0 || len(request.Input) > maxInputs:
		return status.Errorf(codes.InvalidArgument, "input must hold from 1 to %d texts", maxInputs)
	case request.Format != "float" && request.Format != "base64":
		return status.Error(codes.InvalidArgument, "encoding_format must be float or base64")
	}
	result, err := g.embed.Embed(ctx, request.Input, text.WithDimensions(request.Dimensions))
	if err != nil {
		return err
	}
	data := make([]object, len(result.Vectors))
	for i, vector := range result.Vectors {
		data[i] = object{"object": "embedding", "index": i, "embedding": vector}
		if request.Format == "base64" { // That is how encoding/json writes bytes.
			data[i]["embedding"], _ = binary.Append(nil, binary.LittleEndian, vector)
		}
	}
	usage := object{"prompt_tokens": result.PromptTokens, "total_tokens": result.PromptTokens}
	return respond(w, http.StatusOK, object{"object": "list", "model": request.Model, "data": data, "usage": usage})
}
