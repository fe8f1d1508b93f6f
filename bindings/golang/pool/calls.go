package pool

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"slices"
	"sync"

	"example.com/sglang-scheduler/bindings/golang/internal/serving"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
)

// Stream is [scheduler.Client.Stream] on one of the workers. Until the first event, the call moves to
// another worker if its own is dead, full, draining or too slow, or cannot honour an option.
func (p *Pool) Stream(ctx context.Context, request scheduler.Request) iter.Seq2[scheduler.Event, error] {
	return func(yield func(scheduler.Event, error) bool) {
		c := p.newCall(request.RequestID, request.InputIDs, request.Text)
		err := p.run(ctx, c, func(ctx context.Context, on *connection) error {
			sent := request
			if err := serving.Apply(ctx, on.server, &sent); err != nil {
				return err
			}
			for event, err := range on.client.Stream(ctx, sent) {
				switch {
				case err != nil:
					return err
				case !c.committed && isEmptyAbort(event.Completion) && p.isShuttingDown(ctx, c, on):
					return errShutDown
				case !c.commit():
					return errSlow
				case !yield(event, nil):
					return nil
				}
			}
			return nil
		})
		if err != nil {
			yield(scheduler.Event{}, err)
		}
	}
}

// Generate is [scheduler.Client.Generate] on one of the workers, and moves to another as [Pool.Stream]
// does. Its first token arrives with the whole answer, unless [WithFirstTokenTimeout] is set: then it
// streams, in order to see that token.
func (p *Pool) Generate(ctx context.Context, request scheduler.Request) (result *scheduler.Result, err error) {
	if p.firstTokenTimeout == 0 {
		c := p.newCall(request.RequestID, request.InputIDs, request.Text)
		err = p.run(ctx, c, func(ctx context.Context, on *connection) (err error) {
			result, err = on.client.Generate(ctx, request)
			if err == nil && isEmptyAbort(&result.Completions[0]) && !slices.ContainsFunc(result.Completions, hasTokens) && p.isShuttingDown(ctx, c, on) {
				result, err = nil, errShutDown
			}
			return err
		})
		return result, err
	}
	for event, err := range p.Stream(ctx, request) {
		if err != nil {
			return nil, err
		}
		result = event.Result
	}
	return result, nil
}

// Embed is [scheduler.Client.Embed] on the least loaded worker, with failover.
func (p *Pool) Embed(ctx context.Context, request scheduler.EmbedRequest) ([]float32, error) {
	return unary(ctx, p, &call{requestID: request.RequestID}, func(client *scheduler.Client, ctx context.Context) ([]float32, error) {
		return client.Embed(ctx, request)
	})
}

// Score is [scheduler.Client.Score] on one of the workers, with failover.
func (p *Pool) Score(ctx context.Context, prompt scheduler.Request, continuation []uint32) (scheduler.Score, error) {
	c := p.newCall(prompt.RequestID, prompt.InputIDs, "")
	return unary(ctx, p, c, func(client *scheduler.Client, ctx context.Context) (scheduler.Score, error) {
		return client.Score(ctx, prompt, continuation)
	})
}

// Protocol returns the protocol of the first ready worker. [Pool.Workers] has that of each.
func (p *Pool) Protocol(ctx context.Context) (scheduler.Protocol, error) {
	return unary(ctx, p, &call{kind: question}, (*scheduler.Client).Protocol)
}

// ModelInfo describes the served model, as reported by the first worker that answers.
func (p *Pool) ModelInfo(ctx context.Context) (scheduler.ModelInfo, error) {
	return unary(ctx, p, &call{kind: question}, (*scheduler.Client).ModelInfo)
}

// ServerInfo returns the settings and state of the first worker that answers.
func (p *Pool) ServerInfo(ctx context.Context) (scheduler.ServerInfo, error) {
	return unary(ctx, p, &call{kind: question}, (*scheduler.Client).ServerInfo)
}

// TokenizerArchive returns the tokenizer's files, from the first worker that sends them.
func (p *Pool) TokenizerArchive(ctx context.Context) ([]byte, error) {
	return unary(ctx, p, &call{kind: question}, (*scheduler.Client).TokenizerArchive)
}

// Loads returns how busy every ready worker is, with an entry for each of its data-parallel ranks, in
// the order of [Pool.Workers]. A worker that does not answer is left out, and it is an error only if
// none does.
func (p *Pool) Loads(ctx context.Context, include ...string) ([]scheduler.Load, error) {
	loads, err := askAll(p, p.readyConnections(), func(client *scheduler.Client) ([]scheduler.Load, error) {
		return client.Loads(ctx, include...)
	})
	return slices.Concat(loads...), err
}

// Abort is [scheduler.Client.Abort] on the worker that serves the request, which then moves to no other.
// If no call of this pool has the id, every ready worker is asked.
func (p *Pool) Abort(ctx context.Context, requestID string) (bool, error) {
	if requestID == "" {
		return false, fmt.Errorf("%w: requestID is empty, which some servers take for every request", scheduler.ErrInvalidRequest)
	}
	connections, isOurs := p.markAborted(requestID)
	if !isOurs {
		connections = p.readyConnections()
	} else if len(connections) == 0 {
		return true, nil // The call is between two workers, and will not reach the second.
	}
	known, err := askAll(p, connections, func(client *scheduler.Client) (bool, error) { return client.Abort(ctx, requestID) })
	return slices.Contains(known, true), err
}

// markAborted stops the failover of the calls with this id, and returns the connections that they are on.
func (p *Pool) markAborted(requestID string) (connections []*connection, found bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for c := range p.named {
		if c.requestID != requestID {
			continue
		}
		found, c.aborted = true, true
		if c.on != nil && !slices.Contains(connections, c.on) {
			connections = append(connections, c.on)
		}
	}
	return connections, found
}

func (p *Pool) readyConnections() (connections []*connection) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, w := range p.workers {
		if w.state == Ready {
			connections = append(connections, w.current)
		}
	}
	return connections
}

func (p *Pool) newCall(requestID string, ids []uint32, text string) *call {
	return &call{requestID: requestID, prefix: p.prefixOf(ids, text)}
}

// unary runs a call that has one answer.
func unary[T any](ctx context.Context, p *Pool, c *call, method func(*scheduler.Client, context.Context) (T, error)) (answer T, err error) {
	err = p.run(ctx, c, func(ctx context.Context, on *connection) (err error) {
		answer, err = method(on.client, ctx)
		return err
	})
	return answer, err
}

// askAll asks the workers side by side, and returns an answer for each. It fails only if all do.
func askAll[T any](p *Pool, connections []*connection, ask func(*scheduler.Client) (T, error)) ([]T, error) {
	if len(connections) == 0 || p.ctx.Err() != nil {
		return nil, p.exhausted(nil)
	}
	answers, errs := make([]T, len(connections)), make([]error, len(connections))
	var asking sync.WaitGroup
	for i, c := range connections {
		asking.Go(func() { answers[i], errs[i] = ask(c.client) })
	}
	asking.Wait()
	if slices.Contains(errs, nil) {
		return answers, nil
	}
	return nil, cmp.Or(errs...)
}
