package tokenizer

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
)

const promptsFile = "config_sentence_transformers.json"

// These options of the tokenizer change no id, or set the length that the server keeps to.
var harmlessOptions = []string{
	"padding", "padding_side", "pad_to_multiple_of", "trust_remote_code", "truncation", "max_length", "model_max_length",
}

// inputSettings is what a sentence-transformers folder says about making ids of a text.
type inputSettings struct {
	// prompt goes before each text.
	prompt string
	// err says why no input can be encoded. The tokenizer's other uses do not depend on it.
	err error
}

// EncodeInput returns the ids of a text to embed or classify, as sentence-transformers makes them:
// after the folder's default prompt, and with the special tokens. It cuts nothing. A setting that it
// cannot follow gives an error that matches [errors.ErrUnsupported].
func (t *Tokenizer) EncodeInput(text string) ([]uint32, error) {
	if t.inputs.err != nil {
		return nil, t.inputs.err
	}
	return t.Encode(t.inputs.prompt+text, true)
}

// EncodeInputPair is [Tokenizer.EncodeInput] for a query and a document that a cross-encoder is to
// score. It also returns each token's segment.
func (t *Tokenizer) EncodeInputPair(query, document string) (ids, segmentIDs []uint32, err error) {
	if t.inputs.err != nil {
		return nil, nil, t.inputs.err
	}
	return t.EncodePair(t.inputs.prompt+query, document, 0)
}

func (f files) inputSettings() inputSettings {
	var model, config map[string]any
	if err := cmp.Or(f.parse(promptsFile, &model), f.parse(sentenceFile, &config)); err != nil {
		return inputSettings{err: fmt.Errorf("tokenizer: %w", err)}
	}
	if keys := unfollowedKeys(config); len(keys) > 0 {
		return inputSettings{err: fmt.Errorf("tokenizer: cannot follow sentence-transformers' %.200q; send ids: %w", keys, errors.ErrUnsupported)}
	}
	name := model["default_prompt_name"]
	if name == nil {
		return inputSettings{}
	}
	prompt, ok := section(model, "prompts")[fmt.Sprint(name)].(string)
	if !ok && name != "query" && name != "document" { // These two are empty unless the folder fills them.
		return inputSettings{err: fmt.Errorf("tokenizer: %s: default_prompt_name %.80q names no prompt", promptsFile, fmt.Sprint(name))}
	}
	return inputSettings{prompt: prompt}
}

// unfollowedKeys returns the settings that would change the ids in a way that we do not follow.
func unfollowedKeys(config map[string]any) []string {
	processing := section(config, "processing_kwargs")
	options := merged(section(config, "tokenizer_args", "processor_kwargs"), merged(section(processing, "common"), section(processing, "text")))
	keys := slices.DeleteFunc(slices.Sorted(maps.Keys(options)), func(key string) bool { return slices.Contains(harmlessOptions, key) })
	if path, _ := config["tokenizer_name_or_path"].(string); path != "" {
		keys = append(keys, "tokenizer_name_or_path")
	}
	if len(section(section(config, "modality_config"), "message")) > 0 {
		keys = append(keys, "modality_config.message")
	}
	return keys
}

// section returns the object under the first of keys that has one.
func section(config map[string]any, keys ...string) map[string]any {
	for _, key := range keys {
		if object, ok := config[key].(map[string]any); ok {
			return object
		}
	}
	return nil
}
