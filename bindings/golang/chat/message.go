package chat

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// A Message is one turn, in OpenAI's shape.
type Message struct {
	// Role says who speaks: usually "system", "user", "assistant" or "tool".
	Role string `json:"role"`
	// Content is the message's text. For images, use Parts.
	Content string `json:"content"`
	// ReasoningContent is what the assistant thought in this turn. Many templates leave it out of earlier
	// turns.
	ReasoningContent string `json:"reasoning_content,omitempty"`
	// Name names the speaker or the tool, for templates that show it.
	Name string `json:"name,omitempty"`
	// ToolCallID is, in a "tool" message, the ID of the [ToolCall] that it answers.
	ToolCallID string `json:"tool_call_id,omitempty"`
	// ToolCalls holds the calls that the assistant made in this turn.
	ToolCalls []ToolCall `json:"tool_calls,omitempty"`
	// Parts stands in for Content in a message of text and images, and is "content" in JSON. Empty
	// but not nil, it is a "content" of null.
	Parts []Part `json:"-"`
}

// A Part is a piece of text, or an image.
type Part struct {
	// Text is the part's text, if it is not an image.
	Text string
	// Image is nil in a part of text.
	Image *scheduler.Image
}

// A ToolCall is the assistant's request to run a tool, in a reply or in an earlier [Message].
type ToolCall struct {
	// ID ties the call to the "tool" message that answers it, through [Message.ToolCallID].
	ID string `json:"id,omitempty"`
	// Type is "function" by default.
	Type string `json:"type"`
	// Function says which tool to run, and with what.
	Function FunctionCall `json:"function"`
}

// A FunctionCall names a tool and its arguments.
type FunctionCall struct {
	// Name is the tool's name, as its definition in [Conversation.Tools] gives it.
	Name string `json:"name"`
	// Arguments is JSON text, such as {"city":"Oslo"}. The chat template gets the parsed value.
	Arguments string `json:"arguments"`
}

// messageFields is a Message without its methods for JSON.
type messageFields Message

var (
	errContentAndParts = errors.New("both Content and Parts are set")
	errTextAndImage    = errors.New("both Text and Image are set")
)

// MarshalJSON writes "content" as a string, a list of parts, or null.
func (m Message) MarshalJSON() ([]byte, error) {
	var content any
	switch {
	case len(m.Parts) > 0 && m.Content != "":
		return nil, errContentAndParts
	case len(m.Parts) > 0:
		content = m.Parts
	case m.Parts == nil || m.Content != "":
		content = m.Content
	}
	return json.Marshal(struct {
		Role    string `json:"role"`
		Content any    `json:"content"`
		messageFields
	}{m.Role, content, messageFields(m)})
}

// UnmarshalJSON reads what [Message.MarshalJSON] writes.
func (m *Message) UnmarshalJSON(data []byte) error {
	given := struct {
		Content json.RawMessage `json:"content"`
		*messageFields
	}{messageFields: (*messageFields)(m)}
	if err := json.Unmarshal(data, &given); err != nil || given.Content == nil {
		return err
	}
	switch m.Content, m.Parts = "", nil; given.Content[0] {
	case '"':
		return json.Unmarshal(given.Content, &m.Content)
	case '[':
		return json.Unmarshal(given.Content, &m.Parts)
	case 'n':
		m.Parts = []Part{}
		return nil
	}
	return fmt.Errorf("content must be text, a list of parts or null, got %.80s", given.Content)
}

// MarshalJSON writes OpenAI's "text" or "image_url" part. An image's bytes become a data URL.
func (p Part) MarshalJSON() ([]byte, error) {
	if p.Image == nil {
		return json.Marshal(map[string]string{"type": "text", "text": p.Text})
	}
	if p.Text != "" {
		return nil, errTextAndImage
	}
	url := p.Image.URL
	if url == "" {
		url = "data:" + http.DetectContentType(p.Image.Data) + ";base64," + base64.StdEncoding.EncodeToString(p.Image.Data)
	}
	return json.Marshal(map[string]any{"type": "image_url", "image_url": map[string]string{"url": url}})
}

// UnmarshalJSON reads OpenAI's "text" and "image_url" parts, and transformers' "image".
func (p *Part) UnmarshalJSON(data []byte) error {
	var given struct {
		Type, Image, URL string
		Text             *string
		ImageURL         any `json:"image_url"`
	}
	err := json.Unmarshal(data, &given)
	if object, ok := given.ImageURL.(map[string]any); ok {
		given.ImageURL = object["url"]
	}
	openAIURL, _ := given.ImageURL.(string)
	switch url := map[string]string{"image_url": openAIURL, "image": cmp.Or(given.Image, given.URL)}[given.Type]; {
	case err == nil && given.Type == "text" && given.Text != nil:
		*p = Part{Text: *given.Text}
	case err == nil && url != "":
		*p = Part{Image: &scheduler.Image{URL: url}}
	default:
		return fmt.Errorf("content may hold only text and images, got %.80s", data)
	}
	return nil
}
