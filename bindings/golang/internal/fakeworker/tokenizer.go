package fakeworker

import (
	"archive/zip"
	"bytes"
	"crypto/sha256"
	_ "embed"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

// This is the tokenizer of the model tiny: token i is byte i, and three special tokens follow.
const (
	padID = 256 + iota
	bosID
	eosID
	vocabSize
)

var specials = [...]string{"<|endoftext|>", "<|im_start|>", "<|im_end|>"}

//go:embed chat_template.jinja
var chatTemplate string

func encode(text string) (ids []uint32) {
	for text != "" {
		id, size := uint32(text[0]), 1
		if i := slices.IndexFunc(specials[:], func(s string) bool { return strings.HasPrefix(text, s) }); i >= 0 {
			id, size = padID+uint32(i), len(specials[i])
		}
		ids, text = append(ids, id), text[size:]
	}
	return ids
}

// appendToken adds nothing for an id beyond the vocabulary.
func appendToken(text []byte, id uint32) []byte {
	switch {
	case id < padID:
		return append(text, byte(id))
	case id < vocabSize:
		return append(text, specials[id-padID]...)
	}
	return text
}

func decode(ids []uint32) string {
	var text []byte
	for _, id := range ids {
		text = appendToken(text, id)
	}
	return strings.ToValidUTF8(string(text), "\uFFFD")
}

func (w *worker) GetTokenizer(_ *sglangpb.GetTokenizerRequest, stream sglangpb.SglangScheduler_GetTokenizerServer) error {
	var buffer bytes.Buffer
	archive := zip.NewWriter(&buffer)
	add := func(name string, content object) {
		// Neither can fail: the values are plain, and they go to memory.
		member, _ := archive.Create(name)
		json.NewEncoder(member).Encode(content)
	}
	add("tokenizer.json", tokenizerFile())
	add("tokenizer_config.json", object{
		"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": false,
		"pad_token": specials[0], "bos_token": specials[1], "eos_token": specials[2], "chat_template": chatTemplate,
	})
	archive.Close()
	return stream.Send(&sglangpb.GetTokenizerChunk{Data: buffer.Bytes(), Sha256: fmt.Sprintf("%x", sha256.Sum256(buffer.Bytes()))})
}

type object = map[string]any

func tokenizerFile() object {
	// Byte-level BPE spells a printable byte as itself, and the others from U+0100 on.
	vocab, standIn := object{}, rune(0x100)
	for b := range rune(256) {
		if b > 0x20 && b < 0x7F || b > 0xA0 && b != 0xAD {
			vocab[string(b)] = b
		} else {
			vocab[string(standIn)] = b
			standIn++
		}
	}
	var added []object
	for i, content := range specials {
		vocab[content] = padID + i
		added = append(added, object{
			"id": padID + i, "content": content, "special": true,
			"single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
		})
	}
	byteLevel := object{"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false}
	return object{
		"version": "1.0", "truncation": nil, "padding": nil, "added_tokens": added,
		"normalizer": nil, "pre_tokenizer": byteLevel, "post_processor": nil, "decoder": byteLevel,
		"model": object{"type": "BPE", "vocab": vocab, "merges": []string{}},
	}
}
