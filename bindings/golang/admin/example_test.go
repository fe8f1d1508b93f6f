package admin_test

import (
	"context"
	"fmt"
	"log"

	"example.com/sglang-scheduler/bindings/golang/admin"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// A paused worker holds a request until it is resumed. That is the moment to change its weights.
func Example() {
	address, stop := startWorker() // Use the address of sglang-ref-server --enable-admin.
	defer stop()
	ctx := context.Background()
	control, err := admin.Dial(address)
	if err != nil {
		log.Fatal(err)
	}
	defer control.Close()
	client, err := scheduler.Dial(address)
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()

	if err := control.Pause(ctx, admin.Retract); err != nil {
		log.Fatal(err)
	}
	go client.Generate(ctx, scheduler.Request{InputIDs: []uint32{'h', 'i'}, MaxNewTokens: scheduler.Ptr(3)})
	journal, err := control.WaitFor(ctx, admin.Counts{Arrived: 1})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(journal[0].Outcome, "with", journal[0].OutputTokens, "tokens")

	if err := control.Resume(ctx); err != nil {
		log.Fatal(err)
	}
	if journal, err = control.WaitFor(ctx, admin.Counts{Ended: 1}); err != nil {
		log.Fatal(err)
	}
	fmt.Println(journal[0].Outcome, "with", journal[0].OutputTokens, "tokens")
	// Output:
	// running with 0 tokens
	// finished with 3 tokens
}
