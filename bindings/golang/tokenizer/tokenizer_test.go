package tokenizer_test

import (
	"archive/zip"
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/tokenizer"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// folder saves the fake tokenizer, with a BOM and with old replaced by new.
func folder(t *testing.T, old, new string) string {
	path := t.TempDir()
	for name, content := range testserver.TokenizerFiles() {
		content = "\uFEFF" + strings.Replace(content, old, new, 1)
		if err := os.WriteFile(filepath.Join(path, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return path
}

func load(t *testing.T, path string) *tokenizer.Tokenizer {
	loaded, err := tokenizer.Load(path)
	if err != nil {
		t.Fatal(err)
	}
	return loaded
}

func TestAFileBringsTheConfigurationBesideIt(t *testing.T) {
	loaded := load(t, filepath.Join(folder(t, "", ""), "tokenizer.json"))
	if id, _ := loaded.TokenID(loaded.NamedTokens()["eos_token"]); id != testserver.EOS || len(loaded.ChatTemplates()) != 1 {
		t.Errorf("EOS is %d, and the templates are %v", id, loaded.ChatTemplates())
	}
}

func TestAnUnknownComponentIsNamed(t *testing.T) {
	for _, c := range [][3]string{
		{`"normalizer": null`, `"normalizer": {"type": "Nmt"}`, `normalizer "Nmt"`},
		{`"pre_tokenizer": null`, `"pre_tokenizer": {"type": "Whitespace"}`, `pre-tokenizer "Whitespace"`},
		{`"pre_tokenizer": null`, `"pre_tokenizer": {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "("}}`, "Split pattern"},
		{`"post_processor": null`, `"post_processor": {"type": "Other"}`, `post-processor "Other"`},
		{`"ByteFallback"`, `"CTC"`, `decoder "CTC"`},
		{`"BPE"`, `"WordLevel"`, `model "WordLevel"`},
		{`"BPE"`, `"BPE", "dropout": 0.1`, "dropout"},
	} {
		_, err := tokenizer.Load(folder(t, c[0], c[1]))
		if !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("%s: got %v", c[1], err)
		}
	}
}

func TestBrokenFilesAreExplained(t *testing.T) {
	for path, want := range map[string]string{
		t.TempDir():                                    "no tokenizer.json",
		folder(t, "null", "nul"):                       "tokenizer.json is invalid",
		folder(t, `"vocab"`, `"v"`):                    "no vocabulary",
		folder(t, `"merges": []`, `"merges": ["x y"]`): "not in the vocabulary",
	} {
		if _, err := tokenizer.Load(path); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestFetchChecksTheArchive(t *testing.T) {
	altered := testserver.TokenizerArchive(testserver.TokenizerFiles())
	altered[0].Data[5]++
	crowd := map[string]string{}
	for i := range 51 {
		crowd[fmt.Sprint(i)] = ""
	}
	var huge bytes.Buffer
	writer := zip.NewWriter(&huge)
	writer.CreateRaw(&zip.FileHeader{Name: "tokenizer.json", UncompressedSize64: 501 << 20})
	writer.Close()

	for want, pieces := range map[string][]*sglangpb.GetTokenizerChunk{
		"SHA-256":            altered,
		"leaves the archive": testserver.TokenizerArchive(map[string]string{"../tokenizer.json": ""}),
		"51 entries":         testserver.TokenizerArchive(crowd),
		"more than 500 MiB":  {{Data: huge.Bytes()}},
		"not a readable ZIP": {{Data: []byte("hello")}},
	} {
		conn := testserver.Connect(t, testserver.Serve(t, testserver.TokenizerServer(testserver.Worker{}, pieces)))
		if _, err := tokenizer.Fetch(t.Context(), conn); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestADecoderReleasesWholeCharacters(t *testing.T) {
	decoder := load(t, folder(t, "", "")).NewDecoder(true)
	var got []string
	for _, id := range []uint32{0xCE, testserver.Pad, 0x94, 0xFF, 0xF0, 0x9F, 'a', 9999, 0xF0} {
		got = append(got, decoder.Push(id))
	}
	got = append(got, decoder.Flush(), decoder.Flush())
	if want := []string{"", "", "Δ", "\uFFFD", "", "", "\uFFFDa", "", "", "\uFFFD", ""}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestEncodeRefusesInvalidUTF8(t *testing.T) {
	if ids, err := load(t, folder(t, "", "")).Encode("a\xff", false); err == nil {
		t.Errorf("got %v", ids)
	}
}

func TestAnArchiveCarriesNamedTemplates(t *testing.T) {
	files := testserver.TokenizerFiles()
	files["additional_chat_templates/tool_use.jinja"] = "for tools"
	files["additional_chat_templates/deeper/other.jinja"] = "not a template"
	server := testserver.TokenizerServer(testserver.Worker{}, testserver.TokenizerArchive(files))
	fetched, err := tokenizer.Fetch(t.Context(), testserver.Connect(t, testserver.Serve(t, server)))
	if err != nil {
		t.Fatal(err)
	}
	if got := fetched.ChatTemplates(); len(got) != 2 || got["tool_use"] != "for tools" {
		t.Errorf("got the templates %q", got)
	}
}

func TestTokenBytesMayBePartOfACharacter(t *testing.T) {
	loaded := load(t, folder(t, "", ""))
	for id, want := range map[uint32]string{0xC3: "\xc3", 0xA9: "\xa9", testserver.EOS: "</s>", 9999: ""} {
		if got := loaded.TokenBytes(id); string(got) != want {
			t.Errorf("token %d is %q, want %q", id, got, want)
		}
	}
}
