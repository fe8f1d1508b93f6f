package admin

import (
	"encoding/json"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
)

// An Outcome is what became of a call.
type Outcome string

// A call is Running or Stalled until it ends in one of the others.
const (
	Running Outcome = "running"
	Stalled Outcome = "stalled"
	// Finished means that every sample reached its end.
	Finished Outcome = "finished"
	// Aborted means that an abort ended the call, such as one from the Abort RPC.
	Aborted Outcome = "aborted"
	// Cancelled means that the caller gave the call up.
	Cancelled Outcome = "cancelled"
	// Deadline means that the caller's deadline passed first.
	Deadline Outcome = "deadline"
	// Fault means that a rule ended the call or broke its indexes.
	Fault Outcome = "fault"
	// Error means that the call was refused, or failed by itself.
	Error Outcome = "error"
)

// A Call is a Generate or Embed call that arrived.
type Call struct {
	// Number is the call's place in the order of arrival, from 1.
	Number int
	// RPC is "Generate" or "Embed".
	RPC string
	// RequestID is the id that the caller gave the request.
	RequestID string
	// PromptIDs is the prompt as token ids.
	PromptIDs []uint32
	// Prompt is the text of the prompt's ids, special tokens included.
	Prompt string
	// Request is the whole message in protobuf's JSON form, with the schema's field names. Like the
	// prompt, it is empty if the message was too large to keep.
	Request json.RawMessage
	// Metadata holds the text headers, apart from authorization.
	Metadata map[string]string
	// Outcome says whether the call is still under way, or how it ended.
	Outcome Outcome
	// Message is the text of the status or error, if there was one.
	Message string
	// Rule is the place in the script of the rule that took it, from 0, or -1 if none did.
	Rule int
	// OutputTokens counts all samples' tokens so far.
	OutputTokens int
}

// A Journal holds the latest calls, in order of arrival. A first Number above 1 shows that the
// server has dropped some.
type Journal []Call

// Outcomes returns each call's outcome.
func (j Journal) Outcomes() []Outcome {
	outcomes := make([]Outcome, len(j))
	for i, call := range j {
		outcomes[i] = call.Outcome
	}
	return outcomes
}

// Counts are numbers of calls to wait for. Calls that the journal has dropped count too.
type Counts struct {
	// Arrived counts the calls since the server started or was last reset.
	Arrived int
	// Ended counts those of them that have ended.
	Ended int
	// Stalled counts the calls that are stalled now.
	Stalled int
}

func decodeJournal(reply *adminpb.ReadJournalResponse) (journal Journal) {
	for _, message := range reply.GetCalls() {
		call := Call{
			Number:       int(message.Number),
			RPC:          message.Rpc,
			RequestID:    message.RequestId,
			PromptIDs:    message.PromptIds,
			Prompt:       message.Prompt,
			Metadata:     message.Metadata,
			Outcome:      Outcome(message.Outcome),
			Message:      message.Message,
			Rule:         -1,
			OutputTokens: int(message.OutputTokens),
		}
		if message.RequestJson != "" {
			call.Request = json.RawMessage(message.RequestJson)
		}
		if message.Rule != nil {
			call.Rule = int(*message.Rule)
		}
		journal = append(journal, call)
	}
	return journal
}
