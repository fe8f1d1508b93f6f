package tokenizer

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
)

const (
	specFile          = "tokenizer.json"
	configFile        = "tokenizer_config.json"
	specialTokensFile = "special_tokens_map.json"
	templateFile      = "chat_template.jinja"
	templateJSONFile  = "chat_template.json"

	byteOrderMark = "\uFEFF"
)

var fileNames = [...]string{specFile, configFile, specialTokensFile, templateFile, templateJSONFile}

// files holds the contents of those of fileNames that exist.
type files map[string][]byte

// settings is what the files beside tokenizer.json say.
type settings struct{ named, templates map[string]string }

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
	for _, name := range fileNames {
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
	var config, specialTokens, template map[string]any
	err := errors.Join(f.parse(specFile, &s), f.parse(configFile, &config),
		f.parse(specialTokensFile, &specialTokens), f.parse(templateJSONFile, &template))
	if err != nil {
		return nil, err
	}
	t, err := s.build()
	if err != nil {
		return nil, err
	}
	t.named = namedTokens(specialTokens, config)
	if source, ok := f[templateFile]; ok {
		t.templates = chatTemplates(string(bytes.TrimPrefix(source, []byte(byteOrderMark))))
	} else if t.templates = chatTemplates(config["chat_template"]); len(t.templates) == 0 {
		t.templates = chatTemplates(template["chat_template"])
	}
	return t, nil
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

// namedTokens lets later configurations win.
func namedTokens(configs ...map[string]any) map[string]string {
	named := map[string]string{}
	for _, config := range configs {
		for _, role := range []string{"bos", "eos", "unk", "sep", "pad", "cls", "mask", "image", "boi", "eoi"} {
			value := config[role+"_token"]
			if object, ok := value.(map[string]any); ok {
				value = object["content"]
			}
			if token, ok := value.(string); ok {
				named[role+"_token"] = token
			}
		}
	}
	return named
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
