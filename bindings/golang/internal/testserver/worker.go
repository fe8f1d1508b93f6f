// Package testserver runs mock workers on loopback sockets, for this module's tests.
package testserver

import (
	"context"
	"net"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

// Stream is the server's end of a Generate call.
type Stream = sglangpb.SglangScheduler_GenerateServer

// A Handler answers one Generate call.
type Handler func(*sglangpb.GenerateRequest, Stream) error

// A Worker answers with its hooks. Every other RPC is UNIMPLEMENTED.
type Worker struct {
	sglangpb.UnimplementedSglangSchedulerServer

	OnGenerate Handler
	// If OnServerInfo is nil, GetServerInfo is UNIMPLEMENTED.
	OnServerInfo func() (*sglangpb.GetServerInfoResponse, error)
	// If OnEmbed is nil, Embed is UNIMPLEMENTED.
	OnEmbed func(context.Context, *sglangpb.EmbedRequest) ([]float32, error)
	// If Model is nil, GetModelInfo is UNIMPLEMENTED.
	Model *sglangpb.GetModelInfoResponse
}

// Embed calls OnEmbed.
func (w Worker) Embed(ctx context.Context, request *sglangpb.EmbedRequest) (*sglangpb.EmbedResponse, error) {
	if w.OnEmbed == nil {
		return w.UnimplementedSglangSchedulerServer.Embed(ctx, request)
	}
	vector, err := w.OnEmbed(ctx, request)
	return &sglangpb.EmbedResponse{Embedding: vector}, err
}

// GetModelInfo returns Model.
func (w Worker) GetModelInfo(ctx context.Context, request *sglangpb.GetModelInfoRequest) (*sglangpb.GetModelInfoResponse, error) {
	if w.Model == nil {
		return w.UnimplementedSglangSchedulerServer.GetModelInfo(ctx, request)
	}
	return w.Model, nil
}

// Generate calls OnGenerate.
func (w Worker) Generate(request *sglangpb.GenerateRequest, stream Stream) error {
	return w.OnGenerate(request, stream)
}

// GetServerInfo calls OnServerInfo.
func (w Worker) GetServerInfo(ctx context.Context, request *sglangpb.GetServerInfoRequest) (*sglangpb.GetServerInfoResponse, error) {
	if w.OnServerInfo == nil {
		return w.UnimplementedSglangSchedulerServer.GetServerInfo(ctx, request)
	}
	return w.OnServerInfo()
}

// Server returns a server for w that is not yet listening.
func (w Worker) Server(options ...grpc.ServerOption) *grpc.Server {
	server := grpc.NewServer(append(options, grpc.WaitForHandlers(true))...)
	sglangpb.RegisterSglangSchedulerServer(server, w)
	return server
}

// Listen serves on a free loopback port until the server is stopped, and returns the address.
func Listen(server *grpc.Server) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		panic(err)
	}
	go server.Serve(listener)
	return listener.Addr().String()
}

// Serve is Listen until the test ends.
func Serve(t testing.TB, server *grpc.Server) string {
	t.Cleanup(server.Stop)
	return Listen(server)
}

// Connect returns a connection with gRPC's default settings, open until the test ends.
func Connect(t testing.TB, address string) *grpc.ClientConn {
	t.Helper()
	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { conn.Close() })
	return conn
}
