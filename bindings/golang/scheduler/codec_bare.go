package scheduler

import (
	"context"
	"iter"
	"time"
)

// bareCodec refuses by name, and without sending them, the calls that a service may lack. A codec
// embeds it and defines those that its service has.
type bareCodec struct{}

const noSuchRPC = "the service has no such RPC"

func (bareCodec) embed(_ context.Context, l *link, _ *EmbedRequest) ([]float32, error) {
	return nil, l.absentRPC("Embed", noSuchRPC)
}

func (bareCodec) traits(_ context.Context, _ *link, info ServerInfo) (*traits, error) {
	return &traits{extensions: info.Extensions, flags: info.ServerArgs}, nil
}

func (bareCodec) loads(_ context.Context, l *link, _ []string) ([]Load, error) {
	return nil, l.absentRPC("GetLoads", noSuchRPC)
}

func (bareCodec) kvEvents(_ context.Context, l *link, _ uint64) iter.Seq2[KVBatch, error] {
	return func(yield func(KVBatch, error) bool) { yield(KVBatch{}, l.absentRPC("SubscribeKvEvents", noSuchRPC)) }
}

func (bareCodec) tokenizerArchive(_ context.Context, l *link) ([]byte, error) {
	return nil, l.absentRPC("GetTokenizer", noSuchRPC)
}

func (bareCodec) flushCache(_ context.Context, l *link, _ time.Duration) (bool, error) {
	return false, l.absentRPC("FlushCache", noSuchRPC)
}

func (bareCodec) startProfile(_ context.Context, l *link, _ ProfileOptions) (string, error) {
	return "", l.absentRPC("StartProfile", noSuchRPC)
}

func (bareCodec) stopProfile(_ context.Context, l *link) (string, error) {
	return "", l.absentRPC("StopProfile", noSuchRPC)
}

func (bareCodec) loadLoRA(_ context.Context, l *link, _ LoRA) error {
	return l.absentRPC("LoadLoRAAdapter", noSuchRPC)
}

func (bareCodec) unloadLoRA(_ context.Context, l *link, _ string) error {
	return l.absentRPC("UnloadLoRAAdapter", noSuchRPC)
}

func (bareCodec) listLoRAs(_ context.Context, l *link) ([]LoRA, error) {
	return nil, l.absentRPC("ListLoadedLoRAAdapters", noSuchRPC)
}
