package scheduler

import (
	"context"
	"iter"

	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	rc2pb "example.com/sglang-scheduler/bindings/golang/gen/sglang_0_5_3rc2"
)

// A codec makes the calls whose messages differ between wires. It answers in the superset's
// messages, so that one decoder serves all.
type codec interface {
	encode(r *Request, streamed bool) (proto.Message, error)
	// extensions returns what the server must list for r to be honoured.
	extensions(r *Request) []extension
	generate(ctx context.Context, l *link, request proto.Message) iter.Seq2[*sglangpb.GenerateResponse, error]
	embed(ctx context.Context, l *link, request *sglangpb.EmbedRequest) (*sglangpb.EmbedResponse, error)
	abort(ctx context.Context, l *link, requestID string) (bool, error)
	modelInfo(ctx context.Context, l *link) (*sglangpb.GetModelInfoResponse, error)
	serverInfo(ctx context.Context, l *link) (*sglangpb.GetServerInfoResponse, error)
	loads(ctx context.Context, l *link, include []string) ([]*sglangpb.SchedulerLoad, error)
}

// sglangCodec speaks the superset, and so every revision from sglang 0.5.3.post1 on.
type sglangCodec struct{}

func (sglangCodec) encode(r *Request, streamed bool) (proto.Message, error) {
	return encodeRequest(r, streamed)
}

func (sglangCodec) extensions(r *Request) []extension {
	return append(r.customExtensions(), imageExtension(r.Images)...)
}

func (sglangCodec) generate(ctx context.Context, l *link, request proto.Message) iter.Seq2[*sglangpb.GenerateResponse, error] {
	return serverStream[sglangpb.GenerateResponse](ctx, l, "Generate", request)
}

func (sglangCodec) embed(ctx context.Context, l *link, request *sglangpb.EmbedRequest) (*sglangpb.EmbedResponse, error) {
	return unary[sglangpb.EmbedResponse](ctx, l, "Embed", request)
}

func (sglangCodec) abort(ctx context.Context, l *link, requestID string) (bool, error) {
	reply, err := unary[sglangpb.AbortResponse](ctx, l, "Abort", &sglangpb.AbortRequest{RequestId: requestID})
	return reply.GetSuccess(), err
}

func (sglangCodec) modelInfo(ctx context.Context, l *link) (*sglangpb.GetModelInfoResponse, error) {
	return unary[sglangpb.GetModelInfoResponse](ctx, l, "GetModelInfo", &sglangpb.GetModelInfoRequest{})
}

func (sglangCodec) serverInfo(ctx context.Context, l *link) (*sglangpb.GetServerInfoResponse, error) {
	return unary[sglangpb.GetServerInfoResponse](ctx, l, "GetServerInfo", &sglangpb.GetServerInfoRequest{})
}

func (sglangCodec) loads(ctx context.Context, l *link, include []string) ([]*sglangpb.SchedulerLoad, error) {
	reply, err := unary[sglangpb.GetLoadsResponse](ctx, l, "GetLoads", &sglangpb.GetLoadsRequest{Include: include})
	return reply.GetLoads(), err
}

// rc2Codec differs in how SamplingParams is numbered from 17 on.
type rc2Codec struct{ sglangCodec }

func (rc2Codec) encode(r *Request, streamed bool) (proto.Message, error) {
	message, err := encodeRequest(r, streamed)
	if err != nil {
		return nil, err
	}
	s := message.SamplingParams
	renumbered, err := proto.Marshal(&rc2pb.SamplingParams{
		N: int32(s.N), MinNewTokens: int32(s.MinNewTokens), IgnoreEos: s.IgnoreEos,
		StreamInterval: s.GetStreamInterval(), LogitBias: s.LogitBias, CustomParams: s.CustomParams,
	})
	// Unknown fields are sent as they are, which spares a copy of the prompt.
	s.N, s.MinNewTokens, s.IgnoreEos, s.StreamInterval, s.LogitBias, s.CustomParams = 0, 0, false, nil, nil, nil
	s.ProtoReflect().SetUnknown(renumbered)
	return message, err
}

// healthRequest can hold a prompt for any server: those that want none skip the field.
func (d *dialect) healthRequest() proto.Message {
	if d.healthPrompt {
		return &rc2pb.HealthCheckRequest{Tokenized: &rc2pb.TokenizedInput{InputIds: []uint32{1}}}
	}
	return &sglangpb.HealthCheckRequest{}
}
