package tokenizer_test

import (
	"encoding/base64"
	"encoding/binary"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

// smallCharsmap replaces "A" with "a".
func smallCharsmap() []byte {
	const children, leaf, hasValue, isValue = 256, 1, 1 << 8, 1 << 31
	trie := make([]uint32, 512)
	trie[0] = children << 10
	trie[children^'A'] = (children^'A'^leaf)<<10 | hasValue | 'A'
	trie[leaf] = isValue
	data, _ := binary.Append(binary.LittleEndian.AppendUint32(nil, 4*512), binary.LittleEndian, trie)
	return append(data, "a\x00"...)
}

// unigramFile names no model type, like that of XLM-RoBERTa.
func unigramFile(charsmap []byte) string {
	return `{"normalizer": {"type": "Precompiled", "precompiled_charsmap": "` + base64.StdEncoding.EncodeToString(charsmap) + `"},
"pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, {"type": "Metaspace", "replacement": "▁"}]},
"post_processor": {"type": "TemplateProcessing", "single": [{"Sequence": {"id": "A"}}],
 "pair": [{"Sequence": {"id": "A"}}, {"Sequence": {"id": "B", "type_id": 1}}]},
"decoder": {"type": "Metaspace", "replacement": "▁"},
"model": {"unk_id": 0, "byte_fallback": true,
 "vocab": [["<unk>", 0.0], ["▁", -1.5], ["a", -2], ["b", -2], ["ab", -3], ["▁a", -3.25], ["<0x63>", -9e0]]}}`
}

func wordPieceFile(t testing.TB) string {
	data, err := os.ReadFile("testdata/bert/tokenizer.json")
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func saved(t *testing.T, file string) string {
	path := filepath.Join(t.TempDir(), "tokenizer.json")
	if err := os.WriteFile(path, []byte(file), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func TestEncodersCutWords(t *testing.T) {
	unigram, bert := load(t, saved(t, unigramFile(smallCharsmap()))), load(t, "testdata/bert")
	for _, c := range []struct {
		name string
		with *tokenizer.Tokenizer
		text string
		want []uint32
	}{
		{"the best sum beats the longest piece", unigram, " Ab  a", []uint32{1, 4, 5}},
		{"a short cluster is replaced whole", unigram, "A\u0301", []uint32{5}},
		{"a long cluster is replaced in parts", unigram, "A\u0301\u0301\u0301", []uint32{5, 0}},
		{"unknown characters fuse", unigram, "axyzb", []uint32{5, 0, 3}},
		{"a run falls back to bytes only as a whole", unigram, "cc cx", []uint32{1, 6, 6, 1, 0}},
		{"one gap makes a word unknown", bert, "cafesx at", []uint32{0, 6}},
		{"a word at the limit is cut", bert, "at" + strings.Repeat("s", 98), append([]uint32{6}, slices.Repeat([]uint32{4}, 98)...)},
		{"a word past the limit is unknown", bert, "at" + strings.Repeat("s", 99), []uint32{0}},
	} {
		if got, err := c.with.Encode(c.text, false); err != nil || !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v and %v, want %v", c.name, got, err, c.want)
		}
	}
}

func TestBrokenEncodersAreExplained(t *testing.T) {
	charsmap := smallCharsmap()
	changed := func(at int, b byte) string {
		damaged := slices.Clone(charsmap)
		damaged[at] = b
		return unigramFile(damaged)
	}
	unigram, bert := unigramFile(charsmap), wordPieceFile(t)
	for file, want := range map[string]string{
		unigramFile(nil):              "precompiled_charsmap is invalid: it is cut short",
		unigramFile(charsmap[:100]):   "cut short",
		unigramFile(make([]byte, 8)):  "no root",
		changed(6, 0xFF):              "node 0 of its trie",
		changed(8, 2):                 "node 321 of its trie",
		changed(len(charsmap)-1, 255): "not UTF-8",

		strings.Replace(unigram, `map": "`, `map": "!`, 1):                   "base64",
		strings.Replace(unigram, `"unk_id": 0`, `"unk_id": 7`, 1):            "unk_id 7",
		strings.Replace(unigram, `["a", -2]`, `["a"]`, 1):                    "entry 2",
		strings.Replace(unigram, `["a", -2]`, `["a", "-2"]`, 1):              "entry 2",
		strings.Replace(unigram, `"id": "A"`, `"id": "C"`, 1):                "no special token, A or B",
		strings.Replace(unigram, `"replacement"`, `""`, 1):                   "Metaspace without a replacement",
		strings.Replace(unigram, `"▁"}]`, `"▁", "prepend_scheme": "x"}]`, 1): `prepend_scheme "x"`,
		strings.Replace(bert, `continuing_subword_prefix`, ``, 1):            "continuing_subword_prefix",
		strings.Replace(bert, `["[CLS]", 1]`, `["[CLS]", null]`, 1):          "needs cls and sep",
		strings.Replace(bert, `"unk_token": "[UNK]",`, ``, 1):                "needs unk_token",
		strings.Replace(bert, `["[CLS]", 1]`, `["[CLS]"]`, 1):                "needs cls and sep",
		strings.Replace(bert, `"prefix": "##"`, `"prefix": ""`, 1):           `decoder "WordPiece"`,
		strings.Replace(bert, `"max_input_chars_per_word"`, `""`, 1):         `model "WordLevel"`,
	} {
		if _, err := tokenizer.Load(saved(t, file)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestABrokenPairTemplateFailsOnlyPairs(t *testing.T) {
	file := strings.Replace(unigramFile(smallCharsmap()), `"Sequence": {"id": "B"`, `"SpecialToken": {"id": "</s>"`, 1)
	unigram := load(t, saved(t, file))
	if ids, err := unigram.Encode("a", true); !slices.Equal(ids, []uint32{5}) {
		t.Errorf("one text: got %v and %v", ids, err)
	}
	if _, _, err := unigram.EncodePair("a", "b", 0); err == nil || !strings.Contains(err.Error(), `does not define "</s>"`) {
		t.Errorf("a pair: got %v", err)
	}
}

// To read the whole run again for each token would outlast go test's limit.
func TestALongRunOfTokensThatStripWhiteSpace(t *testing.T) {
	const count = 500_000
	stripping := load(t, saved(t, strings.Replace(smallFile, `"<s>", "special": true`, `"\n", "rstrip": true`, 1)))
	ids, err := stripping.Encode(" "+strings.Repeat("\n", count)+" ", false)
	if !slices.Equal(ids, slices.Repeat([]uint32{9}, count)) {
		t.Errorf("got %d ids and %v", len(ids), err)
	}
}

func TestWhatCannotBeEncodedIsExplained(t *testing.T) {
	file := strings.NewReplacer(`"unk_id": 0`, `"unk_id": null`, `"id": "B"`, `"id": "A"`).Replace(unigramFile(smallCharsmap()))
	unigram, bert := load(t, saved(t, file)), load(t, "testdata/bert")
	if _, err := unigram.Encode("ax", false); err == nil || !strings.Contains(err.Error(), "no unk_id") {
		t.Errorf("an unknown character: got %v", err)
	}
	if _, _, err := unigram.EncodePair("a", "b", 0); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("a template without B: got %v", err)
	}
	if ids, _, err := bert.EncodePair("at", "nine", 3); !slices.Equal(ids, []uint32{1, 2, 2}) {
		t.Errorf("room for the special tokens only: got %v and %v", ids, err)
	}
	for _, maxTokens := range []int{2, -1} {
		if _, _, err := bert.EncodePair("at", "nine", maxTokens); err == nil || !strings.Contains(err.Error(), "at least 3") {
			t.Errorf("maxTokens %d: got %v", maxTokens, err)
		}
	}
}
