package pool

import (
	"fmt"
	"time"

	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// An Option configures [Dial].
type Option func(*settings)

type settings struct {
	clientOptions     []scheduler.Option
	prefixTokens      int
	firstTokenTimeout time.Duration
	healthInterval    time.Duration
	healthTimeout     time.Duration
	skipsModelCheck   bool
}

func settingsOf(options []Option) (settings, error) {
	// SGLang's own servers can take 20 s over a health check.
	s := settings{healthInterval: 5 * time.Second, healthTimeout: 30 * time.Second}
	for _, option := range options {
		option(&s)
	}
	switch {
	case s.prefixTokens < 0:
		return s, fmt.Errorf("pool: WithPrefixAffinity needs 0 or more tokens, got %d", s.prefixTokens)
	case s.firstTokenTimeout < 0:
		return s, fmt.Errorf("pool: WithFirstTokenTimeout needs 0 or more, got %v", s.firstTokenTimeout)
	case s.healthInterval <= 0:
		return s, fmt.Errorf("pool: WithHealthInterval needs more than 0, got %v", s.healthInterval)
	case s.healthTimeout <= 0:
		return s, fmt.Errorf("pool: WithHealthTimeout needs more than 0, got %v", s.healthTimeout)
	}
	return s, nil
}

// WithClientOptions configures the client of every worker, for example with an API key or TLS.
// Retries are off unless these turn them on, since each one would delay a failover.
func WithClientOptions(options ...scheduler.Option) Option {
	return func(s *settings) { s.clientOptions = append(s.clientOptions, options...) }
}

// WithPrefixAffinity sends prompts to the same worker if they begin alike for this many tokens, so
// that its prefix cache serves them. Choose more tokens than all your prompts have in common, such as
// a system prompt, or they all prefer one worker. A worker with far more calls than another is passed
// over. The default, 0, always picks the least loaded worker.
func WithPrefixAffinity(tokens int) Option { return func(s *settings) { s.prefixTokens = tokens } }

// WithFirstTokenTimeout cancels a call whose worker has sent nothing after this long, and tries
// another worker. For Embed and Score it bounds the whole answer. The default, 0, waits for ever.
func WithFirstTokenTimeout(timeout time.Duration) Option {
	return func(s *settings) { s.firstTokenTimeout = timeout }
}

// WithHealthInterval sets the pause between health checks of a ready worker. The default is 5 s. A
// closed connection is noticed at once, and a worker that is down is checked every 250 ms or sooner.
func WithHealthInterval(interval time.Duration) Option {
	return func(s *settings) { s.healthInterval = interval }
}

// WithHealthTimeout sets how long a check may take before its worker counts as down. The default is 30 s.
func WithHealthTimeout(timeout time.Duration) Option {
	return func(s *settings) { s.healthTimeout = timeout }
}

// WithoutModelCheck lets in workers whatever they say of their model and tokenizer. It is for copies
// of one model that go by different names.
func WithoutModelCheck() Option { return func(s *settings) { s.skipsModelCheck = true } }
