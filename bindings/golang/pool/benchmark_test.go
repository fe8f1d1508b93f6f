package pool_test

import (
	"slices"
	"testing"
	"time"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
	"example.com/sglang-scheduler/bindings/golang/pool"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/text"
)

// BenchmarkOverhead times a bare client and a pool on the same worker, in turns, and compares their
// medians. The worker answers at once, so nothing hides the pool's share.
func BenchmarkOverhead(b *testing.B) {
	for _, c := range []struct {
		name    string
		tokens  int
		options []pool.Option
	}{
		{"1_token", 1, nil},
		{"128_tokens", 128, nil},
		{"1_token_with_affinity_and_timeout", 1, []pool.Option{pool.WithPrefixAffinity(64), pool.WithFirstTokenTimeout(time.Minute)}},
	} {
		b.Run(c.name, func(b *testing.B) {
			m := newMock(b, testserver.Count)
			bare := must(scheduler.Dial(m.address))
			defer bare.Close()
			backends := []text.Backend{bare, dial(b, []*mock{m}, c.options...)}
			request := scheduler.Request{InputIDs: make([]uint32, 128), MaxNewTokens: &c.tokens, RequestID: "r"}
			var times [2][]time.Duration
			for turn := 0; b.Loop(); turn++ {
				for _, side := range []int{turn % 2, 1 - turn%2} {
					start := time.Now()
					for _, err := range backends[side].Stream(b.Context(), request) {
						if err != nil {
							b.Fatal(err)
						}
					}
					times[side] = append(times[side], time.Since(start))
				}
			}
			alone, pooled := median(times[0]).Seconds(), median(times[1]).Seconds()
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(alone*1e6, "bare-µs")
			b.ReportMetric(pooled*1e6, "pool-µs")
			b.ReportMetric(100*(pooled/alone-1), "added-%")
		})
	}
}

// BenchmarkFailover times from the death of a worker, on which a call waits, to the end of that call on
// another worker.
func BenchmarkFailover(b *testing.B) {
	spare, arrived := newMock(b, testserver.Count), make(chan struct{})
	var times []time.Duration
	for b.Loop() {
		doomed := newMock(b, func(request *sglangpb.GenerateRequest, stream testserver.Stream) error {
			arrived <- struct{}{}
			return stall(request, stream)
		})
		p := dialInOrder(b, doomed, spare)
		done := inBackground(b, stream, p, short)
		<-arrived
		start := time.Now()
		doomed.kill()
		if err := <-done; err != nil {
			b.Fatal(err)
		}
		times = append(times, time.Since(start))
		p.Close()
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median(times).Seconds()*1e3, "median-ms")
	b.ReportMetric(slices.Max(times).Seconds()*1e3, "worst-ms")
}

func median(times []time.Duration) time.Duration {
	slices.Sort(times)
	return times[len(times)/2]
}
