package tokenizer

import (
	"archive/zip"
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"slices"

	"google.golang.org/grpc"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

// The limits that the smg gateway applies to the same archive.
const (
	maxArchiveBytes  = 200 << 20
	maxUnpackedBytes = 500 << 20
	maxEntries       = 50
)

// Fetch loads the archive that a worker's GetTokenizer sends, without touching the disk. If the call
// fails, status.Code works on the error.
func Fetch(ctx context.Context, conn grpc.ClientConnInterface) (*Tokenizer, error) {
	var found files
	archive, err := download(ctx, conn)
	if err == nil {
		found, err = readArchive(archive)
	}
	return found.load("the server's archive", err)
}

func download(ctx context.Context, conn grpc.ClientConnInterface) ([]byte, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	call, err := sglangpb.NewSglangSchedulerClient(conn).GetTokenizer(ctx, &sglangpb.GetTokenizerRequest{},
		grpc.MaxCallRecvMsgSize(maxArchiveBytes))
	if err != nil {
		return nil, err
	}
	var archive []byte
	var checksum string
	for {
		piece, err := call.Recv()
		if err == io.EOF {
			break
		}
		if err != nil {
			return nil, err
		}
		if len(archive)+len(piece.GetData()) > maxArchiveBytes {
			return nil, fmt.Errorf("it is larger than %d MiB", maxArchiveBytes>>20)
		}
		archive, checksum = append(archive, piece.GetData()...), piece.GetSha256()
	}
	if checksum != "" && checksum != fmt.Sprintf("%x", sha256.Sum256(archive)) {
		return nil, errors.New("it does not match its SHA-256")
	}
	return archive, nil
}

// readArchive can trust the declared sizes: package zip fails a member that outgrows its own.
func readArchive(archive []byte) (files, error) {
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
		if slices.Contains(fileNames[:], member.Name) {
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
