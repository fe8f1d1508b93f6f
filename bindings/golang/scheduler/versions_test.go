package scheduler_test

import (
	"testing"

	"google.golang.org/grpc/metadata"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

func TestWeightVersionsComeFromTheTrailer(t *testing.T) {
	for joined, want := range map[string][]string{"": nil, "7": {"7"}, "default,step 1": {"default", "step 1"}} {
		client := serve(t, func(request *sglangpb.GenerateRequest, stream testserver.Stream) error {
			stream.SetTrailer(metadata.Pairs("weight-versions", joined))
			return testserver.Count(request, stream)
		})
		request := scheduler.Request{InputIDs: prompt, N: 2, MaxNewTokens: scheduler.Ptr(2)}
		equal(t, "unstreamed", generate(t, client, request).WeightVersions, want)

		var atLastEvent []string
		for event, err := range client.Stream(t.Context(), request) {
			if err != nil {
				t.Fatal(err)
			}
			if event.Result != nil {
				atLastEvent = event.Result.WeightVersions
			}
		}
		equal(t, "streamed", atLastEvent, want)
	}
}
