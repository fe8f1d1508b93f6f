// Package modelconfig finds a model's folder, and reads the size of its vocabulary from config.json. It
// makes no network call. A size of 0 means that it cannot tell.
package modelconfig

import (
	"archive/zip"
	"bytes"
	"cmp"
	"encoding/json"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"strings"
)

const (
	fileName = "config.json"
	maxBytes = 16 << 20
)

// A model with several parts keeps its language model's settings under one of these keys.
var textParts = []string{"thinker_config", "text_config", "llm_config", "language_config"}

// VocabSizeOnThisMachine looks in the folder modelPath, or else in the Hugging Face cache.
func VocabSizeOnThisMachine(modelPath, modelType string) int {
	folder, found := Folder(modelPath)
	if !found {
		return 0
	}
	return vocabSize(os.DirFS(folder), modelType)
}

// Folder returns the folder on this machine for an absolute path, or for a name in the Hugging Face cache.
func Folder(modelPath string) (folder string, found bool) {
	folder = modelPath
	if !filepath.IsAbs(folder) {
		repository := filepath.Join(hubCache(), "models--"+strings.ReplaceAll(modelPath, "/", "--"))
		commit, err := os.ReadFile(filepath.Join(repository, "refs", "main"))
		if err != nil {
			return "", false
		}
		folder = filepath.Join(repository, "snapshots", strings.TrimSpace(string(commit)))
	}
	stat, err := os.Stat(folder)
	return folder, err == nil && stat.IsDir()
}

// VocabSizeInArchive looks in a ZIP archive.
func VocabSizeInArchive(archive []byte, modelType string) int {
	files, err := zip.NewReader(bytes.NewReader(archive), int64(len(archive)))
	if err != nil {
		return 0
	}
	return vocabSize(files, modelType)
}

func hubCache() string {
	home, _ := os.UserHomeDir()
	caches := cmp.Or(os.Getenv("XDG_CACHE_HOME"), filepath.Join(home, ".cache"))
	root := cmp.Or(os.Getenv("HF_HOME"), filepath.Join(caches, "huggingface"))
	return cmp.Or(os.Getenv("HF_HUB_CACHE"), os.Getenv("HUGGINGFACE_HUB_CACHE"), filepath.Join(root, "hub"))
}

func vocabSize(files fs.FS, modelType string) int {
	if stat, err := fs.Stat(files, fileName); err != nil || !stat.Mode().IsRegular() {
		return 0
	}
	file, err := files.Open(fileName)
	if err != nil {
		return 0
	}
	defer file.Close()
	var config map[string]any
	if json.NewDecoder(io.LimitReader(file, maxBytes)).Decode(&config) != nil {
		return 0
	}
	if modelType != "" && config["model_type"] != modelType {
		return 0 // The server's path names another model on this machine.
	}
	for _, part := range textParts {
		if inner, ok := config[part].(map[string]any); ok {
			config = inner
		}
	}
	if size, _ := config["vocab_size"].(float64); size >= 1 && size <= math.MaxInt32 && size == math.Trunc(size) {
		return int(size)
	}
	return 0
}
