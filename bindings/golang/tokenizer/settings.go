package tokenizer

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
)

const decoderKey = "added_tokens_decoder"

var roles = []string{"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}

// sideFiles is what the files beside tokenizer.json add to it. It reads them as transformers does.
type sideFiles struct {
	config, specialTokens, template, sentence map[string]any
	addedIDs                                  map[string]uint32
}

// stated is the configuration with the older special_tokens_map.json laid over it. A configuration
// that lists its added tokens replaces that file.
func (s *sideFiles) stated() map[string]any {
	if _, ok := s.config[decoderKey]; ok {
		return s.config
	}
	return merged(s.config, s.specialTokens)
}

// names returns the named tokens' texts. The older file always fills the gaps.
func (s *sideFiles) names() map[string]string {
	names := map[string]string{}
	for name, token := range namedTokens(merged(s.specialTokens, s.stated())) {
		names[name] = token.Content
	}
	return names
}

// adjustSteps applies the settings that outrank tokenizer.json's normalizer and pre-tokenizer.
func (s *sideFiles) adjustSteps(spec *spec) {
	// These classes take tokenizer.json as it is.
	class, _ := s.config["tokenizer_class"].(string)
	isPlain := class == "" || class == "PreTrainedTokenizerFast" || class == "TokenizersBackend"
	adds, ok := s.config["add_prefix_space"].(bool)
	if step := spec.PreTokenizer; ok && !isPlain && step != nil && step.Type == "ByteLevel" {
		step.AddPrefixSpace = &adds
	}
	if step := spec.Normalizer; !isPlain && step != nil && step.Type == "BertNormalizer" {
		for key, flag := range map[string]**bool{
			"do_lower_case": &step.Lowercase, "strip_accents": &step.StripAccents,
			"tokenize_chinese_chars": &step.HandleChineseChars,
		} {
			if value, ok := s.config[key].(bool); ok {
				*flag = &value
			} else if _, isNull := s.config[key]; isNull {
				*flag = nil
			}
		}
	}
	if s.sentence["do_lower_case"] == true {
		steps := []*component{{Type: "Lowercase"}, spec.Normalizer}
		spec.Normalizer = &component{Type: "Sequence", Normalizers: steps}
	}
}

// addedTokens returns tokenizer.json's own added tokens, with those that only other files have.
func (s *sideFiles) addedTokens(own []*addedToken, vocab map[string]uint32) ([]*addedToken, error) {
	added, places, nextID := slices.Clone(own), map[string]int{}, uint32(0)
	for _, id := range vocab {
		nextID = max(nextID, id+1)
	}
	for i, token := range own {
		places[token.Content], nextID = i, max(nextID, token.ID+1)
	}
	specials, isNamed := specialTokens(s.stated())
	listed, err := s.listed(specials, places)
	if err != nil {
		return nil, err
	}
	// The id that a file states only orders the tokens. A new one gets the next free id.
	add := func(token *addedToken) {
		id, ok := vocab[token.Content]
		if !ok {
			id, nextID = nextID, nextID+1
		}
		token.ID, places[token.Content] = id, len(added)
		added = append(added, token)
	}
	for _, token := range listed {
		if at, ok := places[token.Content]; !ok {
			add(token)
		} else if token.ID = added[at].ID; *token != *added[at] {
			added[at] = token
		}
		token.Special = token.Special || isNamed[token.Content]
	}
	for _, token := range specials {
		if _, ok := places[token.Content]; !ok {
			add(token)
		}
	}
	return added, nil
}

// listed returns the tokens of added_tokens_decoder, or else of added_tokens.json, by id.
func (s *sideFiles) listed(specials []*addedToken, known map[string]int) (listed []*addedToken, _ error) {
	add := func(id uint32, token *addedToken) {
		if token != nil {
			token.ID, listed = id, append(listed, token)
		}
	}
	if value, ok := s.config[decoderKey]; ok {
		entries, ok := value.(map[string]any)
		for key, entry := range entries {
			id, err := strconv.ParseUint(key, 10, 32)
			ok = ok && err == nil
			add(uint32(id), readToken(entry, false))
		}
		if !ok {
			return nil, fmt.Errorf("%s: %s must pair tokens with ids", configFile, decoderKey)
		}
	} else {
		for content, id := range s.addedIDs {
			if _, ok := known[content]; !ok {
				isSame := func(token *addedToken) bool { return token.Content == content }
				add(id, readToken(content, slices.ContainsFunc(specials, isSame)))
			}
		}
	}
	slices.SortFunc(listed, func(a, b *addedToken) int { return cmp.Compare(a.ID, b.ID) })
	return listed, nil
}

// specialTokens returns the named tokens, the usual roles first, and then those without a name.
func specialTokens(config map[string]any) (tokens []*addedToken, isNamed map[string]bool) {
	named, isNamed := namedTokens(config), map[string]bool{}
	for _, name := range slices.Concat(roles, slices.Sorted(maps.Keys(named))) {
		if token := named[name]; token != nil {
			tokens, isNamed[token.Content] = append(tokens, token), true
		}
	}
	unnamed, _ := config["extra_special_tokens"].([]any)
	if extra, _ := config["extra_special_tokens"].(map[string]any); len(unnamed)+len(extra) == 0 {
		unnamed, _ = config["additional_special_tokens"].([]any)
	}
	for _, value := range unnamed {
		if token := readToken(value, true); token != nil {
			tokens = append(tokens, token)
		}
	}
	return tokens, isNamed
}

func namedTokens(config map[string]any) map[string]*addedToken {
	named := map[string]*addedToken{}
	extra, _ := config["extra_special_tokens"].(map[string]any)
	for name, value := range merged(config, extra) {
		if token := readToken(value, true); token != nil && (extra[name] != nil || strings.HasSuffix(name, "_token")) {
			named[name] = token
		}
	}
	return named
}

// readToken reads a token that is given as its text or as an object. Anything else gives nil.
func readToken(value any, isSpecial bool) *addedToken {
	given, ok := value.(map[string]any)
	if !ok {
		given = map[string]any{"content": value}
	}
	content, _ := given["content"].(string)
	if content == "" {
		return nil
	}
	isSpecial = isSpecial || given["special"] == true
	normalized, ok := given["normalized"].(bool)
	return &addedToken{
		Content: content, Special: isSpecial, Normalized: normalized || !ok && !isSpecial,
		SingleWord: given["single_word"] == true, LStrip: given["lstrip"] == true, RStrip: given["rstrip"] == true,
	}
}

func merged(under, over map[string]any) map[string]any {
	both := map[string]any{}
	maps.Copy(both, under)
	maps.Copy(both, over)
	return both
}
