package tokenizer

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

const (
	specFile          = "tokenizer.json"
	configFile        = "tokenizer_config.json"
	specialTokensFile = "special_tokens_map.json"
	templateFile      = "chat_template.jinja"
	templateJSONFile  = "chat_template.json"
	addedTokensFile   = "added_tokens.json"
	sentenceFile      = "sentence_bert_config.json"
	templateFolder    = "additional_chat_templates"

	responseTemplateKey = "response_template"

	byteOrderMark = "\uFEFF"
)

var fileNames = []string{
	specFile, configFile, specialTokensFile, addedTokensFile, templateFile, templateJSONFile, sentenceFile, promptsFile,
}

// templateName returns the name of the template in a file of templateFolder.
func templateName(file string) (name string, ok bool) {
	name, isInFolder := strings.CutPrefix(file, templateFolder+"/")
	name, isJinja := strings.CutSuffix(name, ".jinja")
	return name, isInFolder && isJinja && !strings.Contains(name, "/")
}

// files holds the contents of those of fileNames that exist, and of the named templates.
type files map[string][]byte

// settings is what the files beside tokenizer.json say.
type settings struct {
	named, templates map[string]string
	responseTemplate string
	inputs           inputSettings
}

// Load reads a model's folder, or a tokenizer.json and the configuration beside it.
func Load(path string) (*Tokenizer, error) {
	found, err := readPath(path)
	return found.load(fmt.Sprintf("%q", path), err)
}

func readPath(path string) (files, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	folder := path
	if !info.IsDir() {
		folder = filepath.Dir(path)
	}
	found := files{}
	templates, _ := fs.Glob(os.DirFS(folder), templateFolder+"/*.jinja") // The pattern is valid.
	for _, name := range slices.Concat(fileNames, templates) {
		file := filepath.Join(folder, name)
		if name == specFile && !info.IsDir() {
			file = path
		}
		if data, err := os.ReadFile(file); err == nil {
			found[name] = data
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	return found, nil
}

// load names source in any error, including err, from reading the files.
func (f files) load(source string, err error) (t *Tokenizer, _ error) {
	if err == nil {
		t, err = f.build()
	}
	if err != nil {
		return nil, fmt.Errorf("tokenizer: cannot load %s: %w", source, err)
	}
	return t, nil
}

func (f files) build() (*Tokenizer, error) {
	if _, ok := f[specFile]; !ok {
		return nil, errors.New("it has no " + specFile)
	}
	var s spec
	var side sideFiles
	var verbatim map[string]json.RawMessage
	err := errors.Join(f.parse(specFile, &s), cmp.Or(f.parse(configFile, &side.config), f.parse(configFile, &verbatim)),
		f.parse(specialTokensFile, &side.specialTokens), f.parse(addedTokensFile, &side.addedIDs),
		f.parse(templateJSONFile, &side.template), f.parse(sentenceFile, &side.sentence))
	if err != nil {
		return nil, err
	}
	if others, _ := side.config["fast_tokenizer_files"].([]any); len(others) > 0 {
		return nil, unsupported("setting", "fast_tokenizer_files")
	}
	t, err := s.build(&side)
	if err != nil {
		return nil, err
	}
	t.inputs = f.inputSettings()
	t.named, t.templates = side.names(), f.templates(&side)
	if side.config[responseTemplateKey] != nil {
		t.responseTemplate = string(verbatim[responseTemplateKey])
	}
	return t, nil
}

// templates lets those in files of their own outrank the configuration's.
func (f files) templates(side *sideFiles) map[string]string {
	text := func(name string) string { return strings.TrimPrefix(string(f[name]), byteOrderMark) }
	templates := chatTemplates(side.config["chat_template"])
	if _, ok := f[templateFile]; ok {
		templates = chatTemplates(text(templateFile))
	} else if len(templates) == 0 {
		templates = chatTemplates(side.template["chat_template"])
	}
	for file := range f {
		if name, ok := templateName(file); ok {
			templates[name] = text(file)
		}
	}
	return templates
}

// parse leaves into as it is if the file is absent.
func (f files) parse(name string, into any) error {
	if data, ok := f[name]; ok {
		if err := json.Unmarshal(bytes.TrimPrefix(data, []byte(byteOrderMark)), into); err != nil {
			return fmt.Errorf("%s is invalid: %w", name, err)
		}
	}
	return nil
}

func chatTemplates(value any) map[string]string {
	templates := map[string]string{}
	add := func(name, source any) {
		if text, _ := source.(string); text != "" {
			templates[fmt.Sprint(name)] = text
		}
	}
	switch value := value.(type) {
	case []any:
		for _, each := range value {
			entry, _ := each.(map[string]any)
			add(entry["name"], entry["template"])
		}
	case map[string]any:
		for name, source := range value {
			add(name, source)
		}
	default:
		add("default", value)
	}
	return templates
}
