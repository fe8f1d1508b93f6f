package tokenizer

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
)

// EncodePair returns two texts as the one sequence that a cross-encoder scores, with the model's
// special tokens. segmentIDs has an entry for each id, and is what BERT calls token type ids.
//
// A maxTokens of 0 cuts nothing. Otherwise the texts lose their ends, the longer one first, until
// the sequence has at most that many tokens.
func (t *Tokenizer) EncodePair(first, second string, maxTokens int) (ids, segmentIDs []uint32, err error) {
	if t.pairErr != nil {
		return nil, nil, fmt.Errorf("tokenizer: cannot encode a pair: %w", t.pairErr)
	}
	specials, _ := t.pair.fill(nil, nil)
	if maxTokens != 0 && maxTokens < len(specials) {
		return nil, nil, fmt.Errorf("tokenizer: maxTokens must be 0 or at least %d, got %d", len(specials), maxTokens)
	}
	a, err := t.Encode(first, false)
	if err != nil {
		return nil, nil, err
	}
	b, err := t.Encode(second, false)
	if err != nil {
		return nil, nil, err
	}
	if room := maxTokens - len(specials); maxTokens != 0 && len(a) > len(b) {
		b, a = truncate(b, a, room)
	} else if maxTokens != 0 {
		a, b = truncate(a, b, room)
	}
	ids, segmentIDs = t.pair.fill(a, b)
	return ids, segmentIDs, nil
}

func truncate(shorter, longer []uint32, room int) (_, _ []uint32) {
	shorter = shorter[:min(len(shorter), room/2)]
	return shorter, longer[:min(len(longer), room-len(shorter))]
}

// A layout is the order of texts and special tokens in a sequence.
type layout []slot

// A slot holds the text "A", the text "B", or else ids.
type slot struct {
	text    string
	ids     []uint32
	segment uint32
}

var plainPair = layout{{text: "A"}, {text: "B", segment: 1}}

func (l layout) fill(a, b []uint32) (ids, segmentIDs []uint32) {
	for _, slot := range l {
		switch slot.text {
		case "A":
			slot.ids = a
		case "B":
			slot.ids = b
		}
		ids = append(ids, slot.ids...)
		segmentIDs = append(segmentIDs, slices.Repeat([]uint32{slot.segment}, len(slot.ids))...)
	}
	return ids, segmentIDs
}

// texts returns the names of its texts, such as "AB".
func (l layout) texts() (names string) {
	for _, slot := range l {
		names += slot.text
	}
	return names
}

func (t *Tokenizer) setPostProcessors(steps []*component) error {
	// A ByteLevel step only moves offsets.
	steps = slices.DeleteFunc(steps, func(c *component) bool { return c.Type == "ByteLevel" })
	t.pair = plainPair
	for _, c := range steps {
		single, err := c.singleLayout()
		if err != nil {
			return err
		}
		if single.texts() != "A" {
			return unsupported("post-processor", "TemplateProcessing without exactly one sequence")
		}
		at := slices.IndexFunc(single, func(s slot) bool { return s.text != "" })
		before, _ := single[:at].fill(nil, nil)
		after, _ := single[at:].fill(nil, nil)
		t.prefix, t.suffix = append(before, t.prefix...), append(t.suffix, after...)
		t.pair, t.pairErr = c.pairLayout(single)
	}
	// Such a file still serves for single texts.
	if len(steps) > 1 {
		t.pairErr = unsupported("post-processor", "Sequence of several templates")
	} else if texts := t.pair.texts(); t.pairErr == nil && texts != "AB" && texts != "BA" {
		t.pairErr = unsupported("post-processor", "TemplateProcessing without each text of a pair once")
	}
	return nil
}

func (c *component) singleLayout() (layout, error) {
	switch c.Type {
	case "TemplateProcessing":
		return c.layout(c.Single)
	case "BertProcessing", "RobertaProcessing":
		cls, sep := readSpecial(c.Cls), readSpecial(c.Sep)
		if cls == nil || sep == nil {
			return nil, errors.New("its post-processor needs cls and sep, each a token and an id")
		}
		return layout{{ids: cls}, {text: "A"}, {ids: sep}}, nil
	}
	return nil, unsupported("post-processor", c.Type)
}

func (c *component) pairLayout(single layout) (layout, error) {
	switch sep := readSpecial(c.Sep); c.Type {
	case "BertProcessing":
		return slices.Concat(single, layout{{text: "B", segment: 1}, {ids: sep, segment: 1}}), nil
	case "RobertaProcessing":
		return slices.Concat(single, layout{{ids: sep}, {text: "B"}, {ids: sep}}), nil
	}
	return c.layout(c.Pair)
}

// readSpecial returns the id in a pair such as ["[CLS]", 101], or nil if it has none.
func readSpecial(entry [2]json.RawMessage) []uint32 {
	var id *uint32
	if err := json.Unmarshal(entry[1], &id); err != nil || id == nil {
		return nil
	}
	return []uint32{*id}
}

// A templatePiece has one of its two fields.
type templatePiece struct {
	SpecialToken, Sequence *struct {
		ID     string
		TypeID uint32 `json:"type_id"`
	}
}

func (c *component) layout(template []templatePiece) (l layout, _ error) {
	for _, piece := range template {
		switch special, text := piece.SpecialToken, piece.Sequence; {
		case special != nil:
			token, ok := c.SpecialTokens[special.ID]
			if !ok {
				return nil, fmt.Errorf("its post-processor does not define %q", special.ID)
			}
			l = append(l, slot{ids: token.IDs, segment: special.TypeID})
		case text != nil && (text.ID == "A" || text.ID == "B"):
			l = append(l, slot{text: text.ID, segment: text.TypeID})
		default:
			return nil, errors.New("its post-processor has a piece that is no special token, A or B")
		}
	}
	return l, nil
}
