package chat_test

import (
	"encoding/json"
	"fmt"
	"log"
	"math"

	"example.com/sglang-scheduler/bindings/golang/chat"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

func ExampleClient_Stream() {
	client, err := chat.Dial(ctx, target) // such as "127.0.0.1:30000"
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	conversation := chat.Conversation{Messages: []chat.Message{{Role: "user", Content: "Name three colours."}}}
	for event, err := range client.Stream(ctx, conversation, scheduler.Request{MaxNewTokens: scheduler.Ptr(32)}) {
		if err != nil {
			log.Fatal(err)
		}
		fmt.Print(event.Text)
	}
	// Output: red green blue
}

func ExamplePart() {
	message := chat.Message{Role: "user", Parts: []chat.Part{
		{Text: "What is this?"},
		{Image: &scheduler.Image{Data: []byte("GIF89a")}}, // a file's bytes, or a URL
	}}
	asOpenAI, err := json.Marshal(message)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(string(asOpenAI))
	// Output: {"role":"user","content":[{"text":"What is this?","type":"text"},{"image_url":{"url":"data:image/gif;base64,R0lGODlh"},"type":"image_url"}]}
}

func ExampleClient_Reply() {
	conversation := chat.Conversation{
		Messages: []chat.Message{{Role: "user", Content: "Is it warm in Oslo?"}},
		Tools:    []json.RawMessage{[]byte(`{"type":"function","function":{"name":"weather"}}`)},
	}
	result, err := client.Reply(ctx, conversation, scheduler.Request{MaxNewTokens: scheduler.Ptr(512)})
	if err != nil {
		log.Fatal(err)
	}
	reply := result.Completions[0]
	fmt.Println(reply.Reasoning)
	conversation.Messages = append(conversation.Messages, reply.Message())
	for _, call := range reply.ToolCalls {
		fmt.Println(call.Function.Name, call.Function.Arguments)
		conversation.Messages = append(conversation.Messages, chat.Message{Role: "tool", ToolCallID: call.ID, Content: "4 °C"})
	}
	// Output:
	// I should look.
	// weather {"city":"Oslo"}
}

func ExampleTemplate_Render() {
	template, err := chat.NewTemplate(client.Tokenizer())
	if err != nil {
		log.Fatal(err)
	}
	prompt, err := template.Render(chat.Conversation{
		Messages: []chat.Message{{Role: "user", Content: "Is 1 < 2?"}},
		Tools:    []json.RawMessage{[]byte(`{"type":"function","function":{"name":"less","description":"a < b"}}`)},
	})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(prompt)
	// Output:
	// {"type": "function", "function": {"name": "less", "description": "a < b"}}
	// user: Is 1 < 2?</s>assistant:
}

func ExampleWithToolChoice() {
	paint := json.RawMessage(`{"name": "paint", "strict": true, "parameters": {"properties": {"colour": {"type": "string"}}}}`)
	conversation := chat.Conversation{Messages: hello, Tools: []json.RawMessage{paint}}
	result, err := client.Reply(ctx, conversation, scheduler.Request{}, chat.WithToolChoice("paint"))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(result.Completions[0].ToolCalls[0].Function.Arguments)
	// Output: {"colour":"red"}
}

func ExampleReplyAs() {
	type Paint struct {
		Colour string `json:"colour"`
	}
	paint, _, err := chat.ReplyAs[Paint](ctx, client, chat.Conversation{Messages: hello}, scheduler.Request{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(paint.Colour)
	// Output: red
}

func ExampleClient_OpenAILogprobs() {
	// These stand for the Logprobs of an event or a completion. They are the two tokens of "é".
	logprobs := []scheduler.TokenLogprob{{TokenID: 0xC3, Logprob: -0.5}, {TokenID: 0xA9, Logprob: math.Inf(-1)}}
	asJSON, err := json.Marshal(client.OpenAILogprobs(logprobs))
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(string(asJSON))
	// Output: {"content":[{"token":"�","logprob":-0.5,"bytes":[195],"top_logprobs":[]},{"token":"�","logprob":-9999,"bytes":[169],"top_logprobs":[]}]}
}
