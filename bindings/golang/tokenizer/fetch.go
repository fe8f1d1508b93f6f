package tokenizer

import (
	"archive/zip"
	"bytes"
	"context"
	"fmt"
	"io"
	"regexp"
	"slices"

	"google.golang.org/grpc"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// These are the limits that the smg gateway applies to the same archive.
const (
	maxArchiveBytes  = 200 << 20
	maxUnpackedBytes = 500 << 20
	maxEntries       = 50
)

var leavesFolder = regexp.MustCompile(`^[/\\]|^[A-Za-z]:|(^|[/\\])\.\.($|[/\\])`)

// Fetch loads the archive that a worker's GetTokenizer sends, in any protocol and without touching
// the disk. A failed call's error is package scheduler's.
func Fetch(ctx context.Context, conn grpc.ClientConnInterface) (*Tokenizer, error) {
	return FetchFrom(ctx, scheduler.NewClient(conn))
}

// FetchFrom is [Fetch] through a client that exists already.
func FetchFrom(ctx context.Context, client *scheduler.Client) (*Tokenizer, error) {
	var found files
	archive, err := client.TokenizerArchive(ctx)
	if err == nil {
		found, err = readArchive(archive)
	}
	return found.load("the server's archive", err)
}

// LoadArchive loads the bytes that [scheduler.Client.TokenizerArchive] returns.
func LoadArchive(archive []byte) (*Tokenizer, error) {
	found, err := readArchive(archive)
	return found.load("the server's archive", err)
}

// readArchive can trust the declared sizes: package zip fails a member that outgrows its own.
func readArchive(archive []byte) (files, error) {
	if len(archive) > maxArchiveBytes {
		return nil, fmt.Errorf("it is larger than %d MiB", maxArchiveBytes>>20)
	}
	bundle, err := zip.NewReader(bytes.NewReader(archive), int64(len(archive)))
	if err != nil {
		return nil, fmt.Errorf("it is not a readable ZIP file: %w", err)
	}
	if len(bundle.File) > maxEntries {
		return nil, fmt.Errorf("it has %d entries, but the limit is %d", len(bundle.File), maxEntries)
	}
	found, room := files{}, uint64(maxUnpackedBytes)
	for _, member := range bundle.File {
		if member.UncompressedSize64 > room {
			return nil, fmt.Errorf("it unpacks to more than %d MiB", maxUnpackedBytes>>20)
		}
		room -= member.UncompressedSize64
		if leavesFolder.MatchString(member.Name) {
			return nil, fmt.Errorf("the path %.80q leaves the archive", member.Name)
		}
	}
	for _, member := range bundle.File {
		if _, isTemplate := templateName(member.Name); isTemplate || slices.Contains(fileNames, member.Name) {
			if found[member.Name], err = readMember(member); err != nil {
				return nil, fmt.Errorf("%s is not readable: %w", member.Name, err)
			}
		}
	}
	return found, nil
}

func readMember(member *zip.File) ([]byte, error) {
	file, err := member.Open()
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(file)
}
