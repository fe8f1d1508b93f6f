package tokenizer_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

// A file with merges and a component of each kind, to mutate.
const smallFile = `{"added_tokens": [{"id": 9, "content": "<s>", "special": true, "lstrip": true}],
"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKC"}, {"type": "Prepend", "prepend": "a"}]},
"pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": true},
 {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "\\s+(?!\\S)"}}, {"type": "ByteLevel"}]},
"decoder": {"type": "ByteLevel"},
"model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2, "Ġ": 3, "Ġab": 4}, "merges": ["a b", "Ġ ab"]}}`

func FuzzTokenizer(f *testing.F) {
	path := filepath.Join(f.TempDir(), "tokenizer.json")
	from := func(t testing.TB, file string) (*tokenizer.Tokenizer, error) {
		os.Remove(path) // Some file systems flush a file that is overwritten.
		if err := os.WriteFile(path, []byte(file), 0o600); err != nil {
			t.Fatal(err)
		}
		return tokenizer.Load(path)
	}
	lossless, err := from(f, testserver.TokenizerFiles()["tokenizer.json"])
	if _, smallErr := from(f, smallFile); err != nil || smallErr != nil {
		f.Fatal(err, smallErr)
	}
	for _, text := range []string{"", "ab  ab 12\n", "Δ🙂</s><pad> <s>", "a\xff\xf0\x9f", "Cafés A\u0301?"} {
		for _, file := range []string{smallFile, wordPieceFile(f), unigramFile(smallCharsmap()), string(smallCharsmap())} {
			f.Add(file, text)
		}
	}
	f.Fuzz(func(t *testing.T, file, text string) {
		checkLossless(t, lossless, text)
		// The bytes also serve as a charsmap, which is hard to mutate through base64.
		for _, file := range []string{file, unigramFile([]byte(file))} {
			if loaded, err := from(t, file); err == nil {
				checkEncodes(t, loaded, text)
			}
		}
	})
}

func checkEncodes(t *testing.T, loaded *tokenizer.Tokenizer, text string) {
	ids, _ := loaded.Encode(text, true)
	if decoded := loaded.Decode(ids, false); !utf8.ValidString(decoded) {
		t.Fatalf("%v decodes to %q", ids, decoded)
	}
	if ids, segmentIDs, _ := loaded.EncodePair(text, "ab", 8); len(ids) > 8 || len(ids) != len(segmentIDs) {
		t.Fatalf("a pair is %v, in the segments %v", ids, segmentIDs)
	}
}

// checkLossless takes a tokenizer whose token i is byte i.
func checkLossless(t *testing.T, lossless *tokenizer.Tokenizer, text string) {
	decoder, streamed := lossless.NewDecoder(false), ""
	for _, b := range []byte(text) {
		piece := decoder.Push(uint32(b))
		if streamed += piece; !utf8.ValidString(piece) {
			t.Fatalf("the decoder released %q", piece)
		}
	}
	streamed += decoder.Flush()
	ids, err := lossless.Encode(text, false)
	if (err == nil) != utf8.ValidString(text) {
		t.Fatalf("encoding %q: %v", text, err)
	}
	if err != nil {
		return
	}
	if escaped, _ := lossless.Encode(lossless.Escape(text), false); slices.ContainsFunc(escaped, lossless.IsSpecial) {
		t.Fatalf("%q keeps a special token when escaped", text)
	}
	// Escape's own mark is dropped by design.
	if decoded := lossless.Decode(ids, false); streamed != text || decoded != text && !strings.Contains(text, "\uFDD0\uFDEF") {
		t.Fatalf("%q came back as %q, and byte by byte as %q", text, decoded, streamed)
	}
}
