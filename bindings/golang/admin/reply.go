package admin

import (
	"errors"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
)

// An Output is what one sample says: exactly Tokens if there are any, or else Text and then EOS.
// A rule's outputs are all of one kind.
type Output struct {
	// Text is what the sample says before its end-of-sequence token, unless Tokens is set.
	Text string
	// Tokens are the sample's exact token ids, with nothing added.
	Tokens []uint32
}

// A ToolCall is a call that a rule makes the model write.
type ToolCall struct {
	// Name is the tool's name: 1 to 128 ASCII letters, digits, "_", "-" and ".".
	Name string
	// Arguments is a JSON object, such as {"city": "Oslo"}. Empty means {}.
	Arguments string
}

// A ReportedLoad holds figures that a worker reports in place of its own. Those left nil stay true.
type ReportedLoad struct {
	// Running counts the requests that run.
	Running *int
	// Waiting counts the requests in the queue.
	Waiting *int
	// WaitingTokens counts the uncached prompt tokens of the requests in the queue.
	WaitingTokens *int
	// TokenUsage is the share of the KV pool in use, from 0 to 1.
	TokenUsage *float64
	// TokensPerSecond is the rate of generation.
	TokensPerSecond *float64
}

func (e *encoder) outputs(r Rule) (messages []*adminpb.Output) {
	outputs := r.Outputs
	if r.Text != "" || len(r.Tokens) > 0 {
		if len(outputs) > 0 {
			e.err = errors.New("set only one of Text, Tokens and Outputs")
		}
		outputs = []Output{{r.Text, r.Tokens}}
	}
	for _, output := range outputs {
		message := &adminpb.Output{Content: &adminpb.Output_Text{Text: output.Text}}
		if len(output.Tokens) > 0 {
			if output.Text != "" {
				e.err = errors.New("set only one of Text and Tokens")
			}
			message.Content = &adminpb.Output_Tokens{Tokens: &adminpb.TokenIds{Ids: output.Tokens}}
		}
		messages = append(messages, message)
	}
	return messages
}

// addReplies puts the rule's calls, logprobs and vector into its message.
func addReplies(message *adminpb.Rule, r Rule) {
	for _, call := range r.ToolCalls {
		message.ToolCalls = append(message.ToolCalls, &adminpb.ToolCall{Name: call.Name, ArgumentsJson: call.Arguments})
	}
	for _, values := range r.Logprobs {
		message.Logprobs = append(message.Logprobs, &adminpb.Logprobs{Values: values})
	}
	for _, value := range r.Embedding {
		message.Embedding = append(message.Embedding, float64(value))
	}
}

func (e *encoder) load(l ReportedLoad) *adminpb.ReportedLoad {
	if l == (ReportedLoad{}) {
		return nil
	}
	return &adminpb.ReportedLoad{
		Running:       e.optional("Load.Running", l.Running),
		Waiting:       e.optional("Load.Waiting", l.Waiting),
		WaitingTokens: e.optional("Load.WaitingTokens", l.WaitingTokens),
		TokenUsage:    l.TokenUsage,
		TokensPerS:    l.TokensPerSecond,
	}
}
