package testserver

import (
	"archive/zip"
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"

	"google.golang.org/grpc"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

// Ids below 256 are bytes. The words can be decoded, but no merge leads to them.
const (
	Red uint32 = 256 + iota
	Green
	Blue
	Gray
	Pad
	EOS
)

// TokenizerFiles returns a byte-fallback tokenizer with a chat template.
func TokenizerFiles() map[string]string {
	vocab := map[string]uint32{"red": Red, "▁green": Green, "▁blue": Blue, "▁gray": Gray}
	for b := range uint32(256) {
		vocab[fmt.Sprintf("<0x%02X>", b)] = b
	}
	encoded, _ := json.Marshal(vocab)
	return map[string]string{
		"tokenizer.json": fmt.Sprintf(`{"normalizer": null, "pre_tokenizer": null, "post_processor": null,
			"added_tokens": [{"id": %d, "content": "<pad>", "special": true}, {"id": %d, "content": "</s>", "special": true}],
			"decoder": {"type": "Sequence", "decoders": [
				{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]},
			"model": {"type": "BPE", "byte_fallback": true, "merges": [], "vocab": %s}}`, Pad, EOS, encoded),
		"tokenizer_config.json": `{"eos_token": {"content": "</s>"}, "chat_template":
			"{% for t in tools or [] %}{{ t | tojson }}{{ '\n' }}{% endfor %}{% for m in messages %}{{ m.role }}: {{ m.content + eos_token }}{% endfor %}assistant:"}`,
	}
}

// TokenizerArchive returns files as the pieces that GetTokenizer sends.
func TokenizerArchive(files map[string]string) []*sglangpb.GetTokenizerChunk {
	var buffer bytes.Buffer
	archive := zip.NewWriter(&buffer)
	for name, content := range files {
		member, _ := archive.Create(name)
		member.Write([]byte(content))
	}
	archive.Close()
	data := buffer.Bytes()
	return []*sglangpb.GetTokenizerChunk{{Data: data[:10]}, {Data: data[10:], Sha256: fmt.Sprintf("%x", sha256.Sum256(data))}}
}

type tokenizerWorker struct {
	Worker
	pieces []*sglangpb.GetTokenizerChunk
}

func (w tokenizerWorker) GetTokenizer(_ *sglangpb.GetTokenizerRequest, stream sglangpb.SglangScheduler_GetTokenizerServer) error {
	for _, piece := range w.pieces {
		if err := stream.Send(piece); err != nil {
			return err
		}
	}
	return nil
}

// TokenizerServer returns a server for w, not yet listening, whose GetTokenizer sends pieces.
func TokenizerServer(w Worker, pieces []*sglangpb.GetTokenizerChunk) *grpc.Server {
	server := grpc.NewServer(grpc.WaitForHandlers(true))
	sglangpb.RegisterSglangSchedulerServer(server, tokenizerWorker{w, pieces})
	return server
}

// Say streams ids one by one, and ends the sample: at EOS if that is the last, or else by length.
func Say(ids ...uint32) Handler {
	var responses []*sglangpb.GenerateResponse
	for _, id := range ids {
		responses = append(responses, Chunk(0, id))
	}
	end := Complete(0, uint32(len(ids)), ids...)
	if ids[len(ids)-1] == EOS {
		end.GetComplete().FinishReason = "stop"
	}
	return Respond(append(responses, end)...)
}
