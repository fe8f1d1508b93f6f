//go:build realserver

package admin_test

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/admin"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/schedulertest"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestStateShowsPausesAndVersions(t *testing.T) {
	ctx, server := t.Context(), schedulertest.Start(t, "--page-size", "4", "--max-total-tokens", "400")
	control := server.Admin
	if state := must(control.State(ctx)); state != (admin.State{PageSize: 4, TotalPages: 100, WeightVersion: "default", Steps: state.Steps}) {
		t.Errorf("at first the state is %+v", state)
	}
	for _, mode := range []admin.PauseMode{admin.Abort, admin.Retract, admin.InPlace} {
		if err := control.Pause(ctx, mode); err != nil || !must(control.State(ctx)).IsPaused {
			t.Errorf("%s did not pause: %v", mode, err)
		}
		if err := control.Resume(ctx); err != nil || must(control.State(ctx)).IsPaused {
			t.Errorf("%s did not resume: %v", mode, err)
		}
	}
	version := must(control.SetWeightVersion(ctx, "step 7"))
	result := must(server.Client().Generate(ctx, scheduler.Request{InputIDs: make([]uint32, 9), MaxNewTokens: scheduler.Ptr(1)}))
	state := must(control.State(ctx))
	if version != "step 7" || state.WeightVersion != version || state.CachedPages != 2 || state.Steps == 0 || !slices.Equal(result.WeightVersions, []string{version}) {
		t.Errorf("the version is %q, the state %+v and the result %+v", version, state, result)
	}
	for _, bad := range []string{"", "a,b"} {
		if _, err := control.SetWeightVersion(ctx, bad); status.Code(err) != codes.InvalidArgument {
			t.Errorf("%q gave %v", bad, err)
		}
	}
}

// tests/go writes the two checkpoints, and has the checksum from Python's client.
func TestAFolderReplacesTheWeights(t *testing.T) {
	ctx, old, next := t.Context(), os.Getenv("OLD_CHECKPOINT"), os.Getenv("NEXT_CHECKPOINT")
	control := schedulertest.Start(t, "--model-path", old, "--allowed-path", next, "--threads", "1").Admin
	before := must(control.WeightsChecksum(ctx))
	if _, err := control.UpdateWeightsFromFolder(ctx, old, ""); err == nil || must(control.WeightsChecksum(ctx)) != before {
		t.Errorf("a folder that is not allowed gave %v", err)
	}
	for _, version := range [][2]string{{"", "1"}, {"best", "best"}} {
		if got := must(control.UpdateWeightsFromFolder(ctx, next, version[0])); got != version[1] || must(control.State(ctx)).WeightVersion != got {
			t.Errorf("%q became %q", version[0], got)
		}
	}
	if after := must(control.WeightsChecksum(ctx)); after == before || after != os.Getenv("NEXT_CHECKSUM") {
		t.Errorf("the checksum went from %s to %s", before, after)
	}
}

func TestRoutedExpertsAndTheirRecord(t *testing.T) {
	ctx, folder := t.Context(), t.TempDir()
	server := schedulertest.Start(t, "--enable-return-routed-experts",
		"--expert-distribution-recorder-mode", "stat", "--expert-distribution-recorder-dir", folder)
	if err := server.Admin.StartExpertRecord(ctx); err != nil {
		t.Fatal(err)
	}
	request := scheduler.Request{InputIDs: []uint32{5, 6, 7}, MaxNewTokens: scheduler.Ptr(1), RoutedExpertsFrom: 1}
	rows := must(server.Client().Generate(ctx, request)).Completions[0].RoutedExperts
	if want := [][]int32{{0, 0, 9, 10, 11, 12}, {0, 0, 11, 12, 13, 14}}; !slices.EqualFunc(rows, want, slices.Equal) {
		t.Errorf("the experts are %v, want %v", rows, want)
	}
	if err := server.Admin.StopExpertRecord(ctx); err != nil {
		t.Fatal(err)
	}
	path := must(server.Admin.DumpExpertRecord(ctx))
	if _, err := os.Stat(path); err != nil || filepath.Dir(path) != folder {
		t.Errorf("the dump is at %q: %v", path, err)
	}
}
