//go:build realserver

package chat_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"iter"
	"slices"
	"testing"

	"example.com/sglang-scheduler/bindings/golang/admin"
	"example.com/sglang-scheduler/bindings/golang/chat"
	"example.com/sglang-scheduler/bindings/golang/pool"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/schedulertest"
	"example.com/sglang-scheduler/bindings/golang/text"
)

func succeed(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A forgetful backend does not pass on its context.
type forgetful struct{ text.Backend }

func (f forgetful) Stream(_ context.Context, request scheduler.Request) iter.Seq2[scheduler.Event, error] {
	return f.Backend.Stream(context.Background(), request)
}

// The clients are made on the first worker alone, so nothing that they learn then suits the others.
func TestAPoolOfMixedProtocols(t *testing.T) {
	ctx := t.Context()
	protocols := []scheduler.Protocol{
		scheduler.SGLang, scheduler.SGLang053RC2, scheduler.SGLang056, scheduler.SGLangSMG, scheduler.VLLM, scheduler.SGLangAPIV1, scheduler.VLLMNative,
	}
	var servers []*schedulertest.Server
	for _, protocol := range protocols {
		servers = append(servers, schedulertest.Start(t, "--protocol", string(protocol)))
	}
	workers, err := pool.Dial(ctx, []string{servers[0].Address})
	succeed(t, err)
	defer workers.Close()
	texts, err := text.NewClientOn(ctx, workers)
	succeed(t, err)
	chats, err := chat.NewClient(texts)
	succeed(t, err)
	for _, server := range servers[1:] {
		succeed(t, workers.Add(ctx, server.Address))
	}
	for i, w := range workers.Workers() {
		if w.State != pool.Ready || w.Protocol != protocols[i] {
			t.Fatalf("got %+v", w)
		}
	}
	script := func(rules ...admin.Rule) {
		for _, server := range servers {
			server.Reset()
			server.Script(rules...)
		}
	}

	t.Run("stop strings", func(t *testing.T) {
		script(admin.Rule{Text: "one two three"})
		for range servers {
			// Five are more than vLLM matches, and 0.5.3rc2 matches none.
			result, err := texts.Generate(ctx, "Count.", scheduler.Request{Stop: []string{"two", "a", "b", "c", "d"}})
			succeed(t, err)
			if sample := result.Completions[0]; sample.Text != "one " || sample.FinishReason != "stop" {
				t.Errorf("got %+v", sample)
			}
		}
		for i, server := range servers {
			matches := !slices.Contains([]scheduler.Protocol{scheduler.SGLang053RC2, scheduler.VLLM, scheduler.VLLMNative}, protocols[i])
			if calls := server.Journal(); len(calls) != 1 || bytes.Contains(calls[0].Request, []byte(`"two"`)) != matches {
				t.Errorf("%s got %d calls: %+v", protocols[i], len(calls), calls)
			}
		}
	})

	t.Run("forced calls", func(t *testing.T) {
		script()
		conversation := chat.Conversation{
			Messages: []chat.Message{{Role: "user", Content: "Ping."}},
			Tools:    []json.RawMessage{[]byte(`{"type": "function", "function": {"name": "ping"}}`)},
		}
		for range servers {
			result, err := chats.Reply(ctx, conversation, scheduler.Request{MaxNewTokens: scheduler.Ptr(1000)}, chat.WithToolChoice("ping"))
			succeed(t, err)
			if calls := result.Completions[0].ToolCalls; len(calls) != 1 || calls[0].Function.Name != "ping" {
				t.Errorf("got %+v", result.Completions[0])
			}
		}
		for i, server := range servers {
			takesTags := protocols[i] != scheduler.SGLang053RC2 && protocols[i] != scheduler.SGLang056
			if calls := server.Journal(); len(calls) != 1 || bytes.Contains(calls[0].Request, []byte("const_string")) != takesTags {
				t.Errorf("%s got %d calls: %+v", protocols[i], len(calls), calls)
			}
		}
	})

	t.Run("a backend that drops the context", func(t *testing.T) {
		conversation := chat.Conversation{
			Messages: []chat.Message{{Role: "user", Content: "Ping."}},
			Tools:    []json.RawMessage{[]byte(`{"type": "function", "function": {"name": "ping"}}`)},
		}
		for _, backend := range []text.Backend{workers, servers[1].Client()} {
			texts, err := text.NewClientOn(ctx, forgetful{backend}, text.WithTokenizer(texts.Tokenizer()))
			succeed(t, err)
			chats, err := chat.NewClient(texts)
			succeed(t, err)
			script(admin.Rule{Text: "one two three"})
			for range servers {
				result, err := texts.Generate(ctx, "Count.", scheduler.Request{Stop: []string{"two", "a", "b", "c", "d"}})
				if err != nil || result.Completions[0].Text != "one " {
					t.Errorf("got %+v and %v", result, err)
				}
			}
			script()
			for range servers {
				// An old worker may refuse the first worker's form of the constraint, but never ignores it.
				result, err := chats.Reply(ctx, conversation, scheduler.Request{MaxNewTokens: scheduler.Ptr(1000)}, chat.WithToolChoice("ping"))
				if err == nil && len(result.Completions[0].ToolCalls) != 1 {
					t.Errorf("got %+v", result.Completions[0])
				}
			}
		}
	})

	t.Run("an option that one worker has", func(t *testing.T) {
		script()
		for range servers {
			_, err := texts.Generate(ctx, "Hi.", scheduler.Request{Priority: 1, MaxNewTokens: scheduler.Ptr(2)})
			succeed(t, err)
		}
		if calls := len(servers[0].Journal()); calls != len(servers) {
			t.Errorf("it got %d calls", calls)
		}
	})

	t.Run("scores and loads", func(t *testing.T) {
		for range servers {
			if score, err := workers.Score(ctx, scheduler.Request{InputIDs: []uint32{97, 98}}, []uint32{99}); err != nil || len(score.Tokens) != 1 {
				t.Errorf("got %+v and %v", score, err)
			}
		}
		if loads, err := workers.Loads(ctx); err != nil || len(loads) < 2 {
			t.Errorf("got %+v and %v", loads, err)
		}
	})

	t.Run("abort", func(t *testing.T) {
		script(admin.Rule{StallAfterTokens: scheduler.Ptr(1)})
		for range servers {
			reason := ""
			for event, err := range workers.Stream(ctx, scheduler.Request{InputIDs: []uint32{97}, RequestID: "r", IgnoreEOS: true}) {
				succeed(t, err)
				if event.Completion != nil {
					reason = event.Completion.FinishReason
				} else if _, err := workers.Abort(ctx, "r"); err != nil {
					t.Error(err)
				}
			}
			if reason != "abort" {
				t.Errorf("it ended with %q", reason)
			}
		}
	})

	t.Run("text on the server", func(t *testing.T) {
		script(admin.Rule{Text: "yes"})
		native, err := pool.Dial(ctx, []string{servers[5].Address, servers[6].Address})
		succeed(t, err)
		defer native.Close()
		client, err := text.NewClientOn(ctx, native)
		succeed(t, err)
		succeed(t, native.Add(ctx, servers[0].Address))
		for range 3 {
			if result, err := client.Generate(ctx, "Well?", scheduler.Request{}); err != nil || result.Completions[0].Text != "yes" {
				t.Errorf("got %+v and %v", result, err)
			}
		}
	})

	t.Run("a kill and a restart", func(t *testing.T) {
		script(admin.Rule{Text: "yes"})
		servers[0].Script(admin.Rule{StallAfterTokens: scheduler.Ptr(0)})
		done := make(chan error)
		// Only the first worker takes a priority, so this call has nowhere else to go.
		go func() {
			_, err := texts.Generate(ctx, "Well?", scheduler.Request{Priority: 1})
			done <- err
		}()
		servers[0].WaitFor(admin.Counts{Stalled: 1})
		servers[0].Kill()
		if err := <-done; !errors.Is(err, pool.ErrNoWorker) {
			t.Errorf("got %v", err)
		}
		for range servers {
			_, err := texts.Generate(ctx, "Well?", scheduler.Request{})
			succeed(t, err)
		}
		servers[0].Restart()
		_, err := texts.Generate(ctx, "Well?", scheduler.Request{Priority: 1})
		succeed(t, err)
	})
}
