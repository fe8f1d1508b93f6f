package admin_test

// What rules mean is tested in package schedulertest.

import (
	"context"
	"errors"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/admin"
	"example.com/sglang-scheduler/bindings/golang/gen/admin"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/schedulertest"
)

func TestAServerWithoutTheServiceIsExplained(t *testing.T) {
	err := admin.NewClient(testserver.Connect(t, testserver.Serve(t, testserver.Worker{}.Server()))).Reset(t.Context())
	if !errors.Is(err, admin.ErrDisabled) || status.Code(err) != codes.Unimplemented || !strings.Contains(err.Error(), "--enable-admin") {
		t.Errorf("got %v", err)
	}
}

func TestARuleThatCannotBeSentNamesItsField(t *testing.T) {
	client := schedulertest.Fake(t).Admin
	for want, rule := range map[string]admin.Rule{
		"rules[1]: Times":          {Times: -1},
		"rules[1]: Chunks":         {Chunks: []int{1, -1}},
		"rules[1]: CutAfterTokens": {CutAfterTokens: scheduler.Ptr(-1)},
		"rules[1]: Seed":           {Seed: -1},
		"rules[1]: Load.Waiting":   {Load: admin.ReportedLoad{Waiting: scheduler.Ptr(-1)}},
		"Text and Tokens":          {Text: "a", Tokens: []uint32{1}},
		"Outputs":                  {Text: "a", Outputs: []admin.Output{{}}},
	} {
		if err := client.Script(t.Context(), admin.Rule{}, rule); status.Code(err) != codes.InvalidArgument || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
}

// firstRelease takes any script, and says nothing of what it understood.
type firstRelease struct {
	grpc.ClientConnInterface
	rules int
}

func (s *firstRelease) Invoke(_ context.Context, _ string, request, _ any, _ ...grpc.CallOption) error {
	s.rules = len(request.(*adminpb.SetScriptRequest).Rules)
	return nil
}

func TestAFieldThatTheServerIsTooOldForIsNamed(t *testing.T) {
	server, old := &firstRelease{}, admin.Rule{Text: "a", Unhealthy: true}
	client := admin.NewClient(server)
	for field, rule := range map[string]admin.Rule{
		"prompt_regex": {PromptRegex: "a"},
		"probability":  {Probability: scheduler.Ptr(0.0)},
		"load":         {Load: admin.ReportedLoad{Waiting: scheduler.Ptr(0)}},
	} {
		if err := client.Script(t.Context(), old); err != nil || server.rules != 1 {
			t.Fatalf("got %v and %d rules", err, server.rules)
		}
		err := client.Script(t.Context(), old, rule)
		if status.Code(err) != codes.FailedPrecondition || !strings.Contains(err.Error(), "rules[1]: "+field) || server.rules != 0 {
			t.Errorf("%s gave %v, and left %d rules", field, err, server.rules)
		}
	}
}

func TestWaitingEndsWithItsContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	go cancel()
	if _, err := schedulertest.Fake(t).Admin.WaitFor(ctx, admin.Counts{Arrived: 1}); status.Code(err) != codes.Canceled {
		t.Errorf("got %v", err)
	}
}

func TestDialTakesTheReadyLinesTargetAndNoWebAddress(t *testing.T) {
	address := schedulertest.Fake(t).Address
	client, err := admin.Dial("grpc://" + address)
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	if journal, err := client.Journal(t.Context()); err != nil || len(journal) != 0 {
		t.Errorf("got %v, %v", journal, err)
	}
	for _, scheme := range []string{"http://", "grpcs://"} {
		if _, err := admin.Dial(scheme + address); err == nil {
			t.Errorf("%s was taken", scheme)
		}
	}
}
