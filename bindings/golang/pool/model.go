package pool

import (
	"archive/zip"
	"bytes"
	"cmp"
	"context"
	"fmt"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// A model is what a worker says of its model and tokenizer. Protocols differ in what they tell, so a
// zero field is unknown, and agrees with anything.
type model struct {
	// source is the target of the worker that said so first.
	source     string
	path, name string
	vocabSize  int
	// tokenizer is the checksum of tokenizer.json. Whole archives differ from server to server.
	tokenizer uint32
}

func describeModel(ctx context.Context, client *scheduler.Client, target string) (model, error) {
	info, err := client.ModelInfo(ctx)
	if unlessUnsupported(err) != nil {
		return model{}, err
	}
	// A worker that was started without a tokenizer refuses this call in a way of its own.
	archive, err := client.TokenizerArchive(ctx)
	if err != nil && (isBusyOrGone(err) || ctx.Err() != nil) {
		return model{}, err
	}
	return model{
		source: target, path: cmp.Or(info.ModelPath, info.ServedModelName), name: cmp.Or(info.ServedModelName, info.ModelPath),
		vocabSize: max(info.VocabSize, 0), tokenizer: tokenizerChecksum(archive),
	}, nil
}

// tokenizerChecksum reads only the archive's directory, and returns 0 if that has no tokenizer.json.
func tokenizerChecksum(archive []byte) uint32 {
	if files, err := zip.NewReader(bytes.NewReader(archive), int64(len(archive))); err == nil {
		for _, file := range files.File {
			if file.Name == "tokenizer.json" {
				return file.CRC32
			}
		}
	}
	return 0
}

// merge adds what other knows to m, or returns [ErrDifferentModel] if they disagree.
func (m *model) merge(other model) error {
	var difference string
	switch {
	// One model may lie at different paths under one served name, or the other way round.
	case differ(m.path, other.path) && differ(m.name, other.name):
		difference = fmt.Sprintf("serves %q, not %q", other.name, m.name)
	case differ(m.vocabSize, other.vocabSize):
		difference = fmt.Sprintf("has a vocabulary of %d tokens, not %d", other.vocabSize, m.vocabSize)
	case differ(m.tokenizer, other.tokenizer):
		difference = "has another tokenizer.json"
	default:
		*m = model{
			source: cmp.Or(m.source, other.source), path: cmp.Or(m.path, other.path), name: cmp.Or(m.name, other.name),
			vocabSize: cmp.Or(m.vocabSize, other.vocabSize), tokenizer: cmp.Or(m.tokenizer, other.tokenizer),
		}
		return nil
	}
	return fmt.Errorf("%w: %s %s (the pool's model is that of %s)", ErrDifferentModel, other.source, difference, m.source)
}

func differ[T comparable](a, b T) bool {
	var unknown T
	return a != unknown && b != unknown && a != b
}
