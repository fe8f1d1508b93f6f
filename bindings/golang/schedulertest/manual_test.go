package schedulertest_test

import (
	"context"
	"errors"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"

	"example.com/sglang-scheduler/bindings/golang/admin"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/schedulertest"
	"example.com/sglang-scheduler/bindings/golang/text"
)

func TestRetriesACutStream(t *testing.T) {
	server := schedulertest.Fake(t) // or schedulertest.Start(t), for the real server
	server.Script(admin.Rule{Times: 1, CutAfterTokens: scheduler.Ptr(2)}, admin.Rule{Text: "hello there"})

	if answer, err := ask(t.Context(), server.Address, "hi"); answer != "hello there" {
		t.Fatalf("got %q, %v", answer, err)
	}
	outcomes := server.WaitFor(admin.Counts{Ended: 2}).Outcomes()
	if !slices.Equal(outcomes, []admin.Outcome{admin.Fault, admin.Finished}) {
		t.Errorf("the calls ended as %v", outcomes)
	}
}

// ask is the code under test. It tries again if the stream is cut.
func ask(ctx context.Context, address, prompt string) (string, error) {
	client, err := text.Dial(ctx, address)
	if err != nil {
		return "", err
	}
	defer client.Close()

	result, err := client.Generate(ctx, prompt, scheduler.Request{})
	if cut := new(scheduler.IncompleteStreamError); errors.As(err, &cut) {
		result, err = client.Generate(ctx, prompt, scheduler.Request{})
	}
	if err != nil {
		return "", err
	}
	return result.Completions[0].Text, nil
}

func TestLeavingAStreamCancelsItsCall(t *testing.T) {
	server := schedulertest.Fake(t)
	server.Script(admin.Rule{Text: "hello", StallAfterTokens: scheduler.Ptr(1)})

	for range server.Client().Stream(t.Context(), scheduler.Request{InputIDs: []uint32{'h', 'i'}}) {
		break
	}
	if call := server.WaitFor(admin.Counts{Ended: 1})[0]; call.Outcome != admin.Cancelled || call.Prompt != "hi" {
		t.Errorf("the call was %+v", call)
	}
}

func TestComesBackAfterACrash(t *testing.T) {
	server := schedulertest.Fake(t)
	server.Kill()
	if _, err := ask(t.Context(), server.Address, "hi"); err == nil {
		t.Fatal("a dead worker answered")
	}
	server.Restart()
	server.Script(admin.Rule{Text: "back"})
	if answer, err := ask(t.Context(), server.Address, "hi"); answer != "back" {
		t.Errorf("got %q, %v", answer, err)
	}
}

func TestSharesAServer(t *testing.T) {
	shared := schedulertest.FakeWith(t, schedulertest.Options{Flags: []string{"--workers", "2"}})
	for _, reply := range []string{"yes", "no"} {
		t.Run(reply, func(t *testing.T) {
			server := shared.For(t)
			server.Reset()
			second := server.Workers()[1]
			second.Script(admin.Rule{Text: reply})
			if answer, err := ask(t.Context(), second.Address, "hi"); answer != reply {
				t.Errorf("got %q, %v", answer, err)
			}
		})
	}
}

func TestMeetsABusyFlakyWorker(t *testing.T) {
	server := schedulertest.Fake(t)
	server.Script(
		admin.Rule{Load: admin.ReportedLoad{Waiting: scheduler.Ptr(40)}},
		admin.Rule{Probability: scheduler.Ptr(0.3), Status: codes.Internal},
		admin.Rule{PromptRegex: `(?i)order #\d+`, Text: "shipped"},
	)
	if loads, err := server.Client().Loads(t.Context()); err != nil || loads[0].WaitingRequests != 40 {
		t.Fatalf("got %v, %v", loads, err)
	}
	shipped := 0
	for range 10 {
		if answer, _ := ask(t.Context(), server.Address, "Where is Order #12?"); answer == "shipped" {
			shipped++
		}
	}
	if shipped != 8 { // The same calls fail in every run.
		t.Errorf("%d calls got through", shipped)
	}
}

func TestTheManualsCodeIsFromThisFile(t *testing.T) {
	manual, source := must(os.ReadFile("../../../docs/guides/go-testing.md")), must(os.ReadFile("manual_test.go"))
	blocks := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(string(manual), -1)
	if len(blocks) == 0 {
		t.Fatal("the manual has no Go code")
	}
	for _, block := range blocks {
		if !strings.Contains(string(source), block[1]) {
			t.Errorf("this is not in manual_test.go:\n%s", block[1])
		}
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}
