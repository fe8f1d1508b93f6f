package schedulertest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"time"
	"unicode"
)

const (
	serverName      = "sglang-ref-server"
	commandVariable = "SGLANG_REF_SERVER"
	sourceVariable  = "SGLANG_REF_SERVER_FROM"
)

var (
	gitURL = regexp.MustCompile(`^(?:git\+)?((?:https?|ssh|file)://\S+)$`)
	// This is git's short form of an ssh URL, as in git@host:team/project.git.
	shortGitURL = regexp.MustCompile(`^([\w.-]+@[\w.-]+):/?(\S+)$`)
)

// installed maps a requirement to its server's path, so that uv runs once for all of a package's tests.
var installed = struct {
	sync.Mutex
	paths map[string]string
}{paths: map[string]string{}}

// findServer returns the words of a command that can serve the model.
func findServer(model string, timeout time.Duration) ([]string, error) {
	if line := os.Getenv(commandVariable); strings.TrimSpace(line) != "" {
		words, err := parseCommand(line)
		if err != nil {
			return nil, fmt.Errorf("$%s: %w", commandVariable, err)
		}
		return words, nil
	}
	path, err := exec.LookPath(serverName)
	if err == nil {
		return []string{path}, nil
	}
	extra := "server"
	if model == "sim" {
		extra = "sim"
	}
	source := os.Getenv(sourceVariable)
	if source == "" {
		return nil, fmt.Errorf(`%w. Run pip install "sglang-scheduler[%s] @ git+URL", where URL is the git repository that this `+
			"module came from, and put %s on PATH or its path in $%s. Or get uv, and set $%s to that URL or to a clone's folder",
			err, extra, serverName, commandVariable, sourceVariable)
	}
	if path, err = install(source, extra, timeout); err != nil {
		return nil, fmt.Errorf("$%s: %w", sourceVariable, err)
	}
	return []string{path}, nil
}

// parseCommand takes line for one path if a program is there. Otherwise it splits it at the spaces
// that are not within quotes.
func parseCommand(line string) ([]string, error) {
	if path, err := exec.LookPath(line); err == nil {
		return []string{path}, nil
	}
	var words []string
	var quote rune
	inWord := false
	for _, r := range line {
		if quote == 0 && unicode.IsSpace(r) {
			inWord = false
			continue
		}
		if !inWord {
			words, inWord = append(words, ""), true
		}
		switch {
		case quote == 0 && (r == '"' || r == '\''):
			quote = r
		case quote != 0 && r == quote:
			quote = 0
		default:
			words[len(words)-1] += string(r)
		}
	}
	if quote != 0 {
		return nil, fmt.Errorf("it is not a program's path, and as a command it leaves a %c open", quote)
	}
	if _, err := exec.LookPath(words[0]); err != nil {
		return nil, fmt.Errorf("it is neither a program's path nor a command: %w", err)
	}
	return words, nil
}

// install has uv build an environment in its cache, and returns the path of the server there. We
// run that ourselves, so that signals reach it and a restart fetches nothing.
func install(source, extra string, timeout time.Duration) (string, error) {
	location, err := locate(source)
	if err != nil {
		return "", err
	}
	// With a location, no index is asked for this name, which is not ours on any of them.
	requirement := fmt.Sprintf("sglang-scheduler[%s] @ %s", extra, location)
	installed.Lock()
	defer installed.Unlock()
	if path, ok := installed.paths[requirement]; ok {
		return path, nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	uv := exec.CommandContext(ctx, "uv", "tool", "run", "--isolated", "--from", requirement,
		"python", "-I", "-X", "utf8", "-c", "import sysconfig; print(sysconfig.get_path('scripts'))")
	var said bytes.Buffer
	uv.Stderr, uv.WaitDelay = &said, time.Second
	// uv starts git and builds, which must end with it.
	giveOwnGroup(uv)
	uv.Cancel = func() error { killGroup(uv); return nil }
	scripts, err := uv.Output()
	switch {
	case errors.Is(err, exec.ErrNotFound):
		return "", fmt.Errorf("it needs uv on PATH: %w", err)
	case err != nil && ctx.Err() != nil:
		return "", fmt.Errorf("uv had not installed the server within StartTimeout, %v\n%s", timeout, &said)
	case err != nil:
		return "", fmt.Errorf("uv could not install the server: %w\n%s", err, &said)
	}
	installed.paths[requirement] = filepath.Join(strings.TrimSpace(string(scripts)), serverName)
	return installed.paths[requirement], nil
}

// locate returns the source as a URL that uv takes. It refuses all else, and so any package name.
func locate(source string) (string, error) {
	if found := gitURL.FindStringSubmatch(source); found != nil {
		return "git+" + found[1], nil
	}
	if found := shortGitURL.FindStringSubmatch(source); found != nil {
		return "git+ssh://" + found[1] + "/" + found[2], nil
	}
	folder, err := filepath.Abs(source)
	if err == nil {
		_, err = os.Stat(filepath.Join(folder, "pyproject.toml"))
	}
	if err != nil {
		return "", fmt.Errorf("it must be a checkout of sglang-scheduler or its git URL, never a package's name: %w", err)
	}
	return (&url.URL{Scheme: "file", Path: "/" + strings.TrimPrefix(filepath.ToSlash(folder), "/")}).String(), nil
}
