package schedulertest_test

import (
	"context"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/admin"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/schedulertest"
)

// The worker fails once, and its journal proves that the client tried again.
func Example() {
	t := &exampleTest{} // A test has its own t.
	defer t.end()

	server := schedulertest.Fake(t)
	server.Script(admin.Rule{Times: 1, Status: codes.Unavailable}, admin.Rule{Tokens: []uint32{7, 8}})
	client := server.Client(scheduler.WithMaxRetries(1))
	result, err := client.Generate(context.Background(), scheduler.Request{InputIDs: []uint32{'h', 'i'}})
	if err != nil {
		t.Fatalf("%v", err)
	}
	fmt.Println(result.Completions[0].TokenIDs, server.WaitFor(admin.Counts{Ended: 2}).Outcomes())
	// Output: [7 8] [fault finished]
}

func ExampleServer_Restart() {
	t := &exampleTest{} // A test has its own t.
	defer t.end()

	server := schedulertest.Fake(t)
	client := server.Client()
	server.Kill()
	_, err := client.ModelInfo(context.Background())
	fmt.Println(status.Code(err))

	server.Restart()
	_, err = client.ModelInfo(context.Background())
	fmt.Println(status.Code(err))
	// Output:
	// Unavailable
	// OK
}
