package fakeworker

import (
	"slices"
	"strconv"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

// A scriptedCall sends one Generate call's samples as its rule says.
type scriptedCall struct {
	openCall
	request *sglangpb.GenerateRequest
	stream  sglangpb.SglangScheduler_GenerateServer

	samples []*sample
	// open counts the samples whose complete is still due.
	open int
	// turns is what is left of the rule's interleave.
	turns []uint32
	// current is the sample whose turn it was last.
	current *sample
	// rest counts the tokens left of a chunk that a stall has split.
	rest int
	// stallAt is nil once the stall is over.
	stallAt *uint32
	// tokens counts what all samples have sent so far.
	tokens uint32
	// begun is true once any message has been sent.
	begun bool
	// broken is true once a wrong index has been sent.
	broken bool
	// gone is true once a message could not be sent.
	gone bool
}

func (c *scriptedCall) run() ending {
	c.samples = newSamples(c.request, c.rule)
	c.open, c.turns, c.stallAt = len(c.samples), c.rule.Interleave, c.rule.StallAfterTokens
	c.sleep(c.rule.DelayS)
	priority := c.request.GetSamplingParams().GetCustomParams().GetFields()["priority"].GetNumberValue()
	if refusal := c.takePlaces(len(c.samples), priority); refusal != nil {
		return *refusal
	}
	for c.open > 0 {
		switch failAt := failsAfter(c.rule); {
		case c.isAbandoned():
			return abandoned(c.ctx)
		case c.journaled.aborted.Err() != nil:
			c.abort()
		case c.isDue(c.stallAt) && (failAt == nil || *c.stallAt <= *failAt):
			c.stallAt = nil
			c.stall()
		case c.isDue(failAt):
			return c.fail()
		case !c.awaitResume():
			c.step()
		}
	}
	return ending{} // The last complete has ended the entry.
}

// isAbandoned reports whether the caller has gone. It is false after a wrong index, so that the
// journal shows the fault and not the caller's reaction to it.
func (c *scriptedCall) isAbandoned() bool {
	return !c.broken && (c.gone || c.ctx.Err() != nil)
}

// isDue reports whether so many tokens have been sent, or the next message would end the call.
func (c *scriptedCall) isDue(after *uint32) bool {
	if after == nil {
		return false
	}
	if !c.request.Stream {
		next := c.samples[len(c.samples)-c.open]
		return c.open == 1 || c.tokens+uint32(len(next.ids)) >= *after
	}
	isLast := c.open == 1 && !slices.ContainsFunc(c.samples, func(s *sample) bool { return s.sent < len(s.ids) })
	return isLast || c.tokens >= *after
}

// step sends the next chunk or complete.
func (c *scriptedCall) step() {
	s := c.next()
	c.current = s
	if !c.request.Stream || s.sent == len(s.ids) {
		if c.complete(s); c.open > 0 {
			c.sleep(c.rule.ChunkDelayS)
		}
		return
	}
	whole := c.rest
	if whole == 0 {
		whole = s.nextSize(c.rule.Chunks)
	}
	size := whole
	for _, after := range []*uint32{c.stallAt, failsAfter(c.rule)} {
		if after != nil {
			size = int(min(uint32(size), *after-c.tokens))
		}
	}
	c.rest = whole - size
	c.count(size)
	c.send(s.takeChunk(size))
	if s.sent < len(s.ids) { // A last chunk and its complete go together.
		c.sleep(c.rule.ChunkDelayS)
	}
}

// next prefers what the current sample owes, then the rule's order, and then takes the samples in turn.
func (c *scriptedCall) next() *sample {
	if s := c.current; s != nil && !s.complete && (c.rest > 0 || s.sent == len(s.ids)) {
		return s
	}
	for c.request.Stream && len(c.turns) > 0 {
		index := c.turns[0]
		c.turns = c.turns[1:]
		if index < uint32(len(c.samples)) && !c.samples[index].complete {
			return c.samples[index]
		}
	}
	at := 0
	if c.current != nil {
		at = int(c.current.index) + 1
	}
	for c.samples[at%len(c.samples)].complete {
		at++
	}
	return c.samples[at%len(c.samples)]
}

func (c *scriptedCall) complete(s *sample) {
	c.count(len(s.ids) - s.sent)
	c.open--
	repeats := c.rule.RepeatIndex != nil && *c.rule.RepeatIndex == s.index
	c.broken = c.broken || repeats || c.rule.UnknownIndex != nil
	// The entry ends first, so that a caller who has its result finds it ended.
	switch {
	case c.open > 0:
	case s.reason == "abort":
		c.record(ending{outcome: "aborted"})
	case c.broken:
		c.record(ending{outcome: "fault"})
	default:
		c.record(ending{outcome: "finished"})
	}
	response := s.takeComplete()
	c.send(response)
	if repeats {
		c.send(response)
	}
}

func (c *scriptedCall) count(tokens int) {
	c.tokens += uint32(tokens)
	c.w.mu.Lock()
	defer c.w.mu.Unlock()
	c.journaled.entry.OutputTokens = c.tokens
}

func (c *scriptedCall) send(response *sglangpb.GenerateResponse) {
	isFirst := !c.begun
	c.begun = true
	if index := c.rule.UnknownIndex; isFirst && index != nil && response.GetError() == nil {
		stray := proto.CloneOf(response)
		if chunk := stray.GetChunk(); chunk != nil {
			chunk.Index = *index
		} else {
			stray.GetComplete().Index = *index
		}
		c.broken = true
		c.send(stray)
	}
	response = &sglangpb.GenerateResponse{RequestId: c.request.RequestId, Response: response.Response}
	c.gone = c.gone || c.stream.Send(response) != nil
}

func (c *scriptedCall) abort() {
	for _, s := range c.samples {
		if !s.complete {
			s.ids, s.reason = s.ids[:s.sent], "abort"
			c.complete(s)
		}
	}
}

func (c *scriptedCall) fail() ending {
	end := c.fault()
	if c.rule.Error != nil {
		c.send(&sglangpb.GenerateResponse{Response: &sglangpb.GenerateResponse_Error{Error: &sglangpb.GenerateError{
			Message: end.message, HttpStatusCode: strconv.Itoa(int(*c.rule.Error)),
		}}})
	}
	return end
}

// drop returns once the client has closed its end too.
func (c *scriptedCall) drop() error {
	if err := c.stream.Send(&sglangpb.GenerateResponse{RequestId: dropText}); err != nil {
		return err
	}
	<-c.ctx.Done()
	return status.Error(codes.Unavailable, defaultMessage)
}
