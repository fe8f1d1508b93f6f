package testserver

import (
	"cmp"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/structpb"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

// Every chunk and complete made here reports these token counts.
const (
	PromptTokens = 2
	CachedTokens = 1
)

// Respond returns a handler that sends responses and ends with OK.
func Respond(responses ...*sglangpb.GenerateResponse) Handler {
	return func(_ *sglangpb.GenerateRequest, stream Stream) error { return Send(stream, responses...) }
}

// Send sends responses in order.
func Send(stream Stream, responses ...*sglangpb.GenerateResponse) error {
	for _, response := range responses {
		if err := stream.Send(response); err != nil {
			return err
		}
	}
	return nil
}

// Chunk brings ids and their [Logprobs] for sample index.
func Chunk(index uint32, ids ...uint32) *sglangpb.GenerateResponse {
	return &sglangpb.GenerateResponse{Response: &sglangpb.GenerateResponse_Chunk{Chunk: &sglangpb.GenerateStreamChunk{
		Index: index, TokenIds: ids, OutputLogprobs: Logprobs(ids...),
		PromptTokens: PromptTokens, CachedTokens: CachedTokens,
	}}}
}

// Complete ends sample index with the reason "length". It claims total tokens and holds ids.
func Complete(index, total uint32, ids ...uint32) *sglangpb.GenerateResponse {
	return &sglangpb.GenerateResponse{Response: &sglangpb.GenerateResponse_Complete{Complete: &sglangpb.GenerateComplete{
		Index: index, OutputIds: ids, OutputLogprobs: Logprobs(ids...), CompletionTokens: total,
		FinishReason: "length", PromptTokens: PromptTokens, CachedTokens: CachedTokens,
	}}}
}

// Logprobs gives each id the logprob -id/8, which is exact in float32.
func Logprobs(ids ...uint32) *sglangpb.OutputLogProbs {
	logprobs := &sglangpb.OutputLogProbs{TokenIds: ids}
	for _, id := range ids {
		logprobs.TokenLogprobs = append(logprobs.TokenLogprobs, -float32(id)/8)
	}
	return logprobs
}

// Extensions returns an OnServerInfo hook that lists names.
func Extensions(names ...any) func() (*sglangpb.GetServerInfoResponse, error) {
	return func() (*sglangpb.GetServerInfoResponse, error) {
		info, err := structpb.NewStruct(map[string]any{"extensions": names})
		return &sglangpb.GetServerInfoResponse{SchedulerInfo: info}, err
	}
}

// Count is a well-behaved handler whose sample i counts up from 10(i+1) to the token limit.
func Count(request *sglangpb.GenerateRequest, stream Stream) error {
	length := request.GetSamplingParams().GetMaxNewTokens()
	samples := make([][]uint32, request.GetSamplingParams().GetN())
	var responses []*sglangpb.GenerateResponse
	for step := range length {
		for index := range uint32(len(samples)) {
			id := 10*(index+1) + step
			samples[index] = append(samples[index], id)
			if request.GetStream() {
				responses = append(responses, Chunk(index, id))
			}
		}
	}
	for index, ids := range samples {
		responses = append(responses, Complete(uint32(index), length, ids...))
	}
	for _, response := range responses {
		addAskedFor(request, response)
	}
	return Send(stream, responses...)
}

// addAskedFor adds empty top rows and the prompt's logprobs. Every prompt token scores -0.5, the best.
func addAskedFor(request *sglangpb.GenerateRequest, response *sglangpb.GenerateResponse) {
	output := cmp.Or(response.GetChunk().GetOutputLogprobs(), response.GetComplete().GetOutputLogprobs())
	if request.GetTopLogprobsNum() > 0 {
		for range output.GetTokenIds() {
			output.TopLogprobs = append(output.TopLogprobs, &sglangpb.TopLogProbs{})
		}
	}
	if response.GetComplete() == nil || !request.GetReturnLogprob() || request.GetLogprobStartLen() < 0 {
		return
	}
	input := &sglangpb.InputLogProbs{TokenIds: request.GetTokenized().GetInputIds()[request.GetLogprobStartLen():]}
	for i, id := range input.TokenIds {
		value, row := &sglangpb.InputTokenLogProb{}, &sglangpb.TopLogProbs{}
		if i > 0 {
			value.Value, row.TokenIds, row.Values = proto.Float32(-0.5), []uint32{id}, []float32{-0.5}
		}
		input.TokenLogprobs = append(input.TokenLogprobs, value)
		if request.GetTopLogprobsNum() > 0 {
			input.TopLogprobs = append(input.TopLogprobs, row)
		}
	}
	response.GetComplete().InputLogprobs = input
}
