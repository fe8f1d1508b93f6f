package tokenizer

import (
	"archive/zip"
	"bytes"
	"fmt"
	"strings"
	"testing"

	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
)

// archiveOf returns a tokenizer's archive with this many entries, which claim this size together.
func archiveOf(entries, unpackedBytes int) []byte {
	var buffer bytes.Buffer
	archive, content := zip.NewWriter(&buffer), testserver.TokenizerFiles()["tokenizer.json"]
	member, _ := archive.Create("tokenizer.json")
	member.Write([]byte(content))
	archive.CreateRaw(&zip.FileHeader{Name: "unread", UncompressedSize64: uint64(unpackedBytes - len(content))})
	for i := 2; i < entries; i++ {
		archive.Create(fmt.Sprint(i))
	}
	archive.Close()
	return buffer.Bytes()
}

func TestEachStatedLimitOfAnArchiveIsTheRealOne(t *testing.T) {
	// TestFetchChecksTheArchive shows that Fetch goes this way, and sending 200 MiB would be slow.
	load := func(archive []byte) error {
		found, err := readArchive(archive)
		_, err = found.load("the archive", err)
		return err
	}
	for _, c := range []struct {
		refusal string
		limit   int
		archive func(size int) []byte
	}{
		{"51 entries", 50, func(size int) []byte { return archiveOf(size, 1<<20) }},
		{"more than 500 MiB", 500 << 20, func(size int) []byte { return archiveOf(2, size) }},
		{"larger than 200 MiB", 200 << 20, func(size int) []byte {
			// A ZIP file is read from its end, so anything may come before it.
			padded, archive := make([]byte, size), archiveOf(2, 1<<20)
			copy(padded[size-len(archive):], archive)
			return padded
		}},
	} {
		if err := load(c.archive(c.limit)); err != nil {
			t.Errorf("at %d: %v", c.limit, err)
		}
		if err := load(c.archive(c.limit + 1)); err == nil || !strings.Contains(err.Error(), c.refusal) {
			t.Errorf("got %v, want %s", err, c.refusal)
		}
	}
}
