package scripted

import (
	"cmp"
	"slices"
	"strconv"
	"time"

	rpccode "google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"example.com/sglang-scheduler/bindings/golang/gen/admin"
	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

// A playback sends one call's samples as its rule says.
type playback struct {
	w       *worker
	request *sglangpb.GenerateRequest
	stream  sglangpb.SglangScheduler_GenerateServer
	call    *call
	rule    *adminpb.Rule // empty if none took the call

	samples []*sample
	open    int      // samples whose complete is still due
	turns   []uint32 // what is left of the rule's interleave
	current *sample  // whose turn it was last
	rest    int      // tokens left of a chunk that a stall has split
	stallAt *uint32  // nil once the stall is over
	tokens  uint32   // sent so far, by all samples
	begun   bool     // whether any message has been sent
	broken  bool     // whether a wrong index has been sent
	gone    bool     // whether a message could not be sent
}

func (p *playback) run() ending {
	for index := range max(1, p.request.GetSamplingParams().GetN()) {
		p.samples = append(p.samples, newSample(p.request, index, p.rule.Outputs))
	}
	p.open, p.turns, p.stallAt = len(p.samples), p.rule.Interleave, p.rule.StallAfterTokens
	if p.rule.DropAfterTokens != nil {
		grpc.SetSendCompressor(p.stream.Context(), encoding.Identity) // The connection must see the marker.
	}
	p.sleep(p.rule.DelayS)
	for p.open > 0 {
		switch failAt := failsAfter(p.rule); {
		case p.isAbandoned():
			return abandoned(p.stream.Context())
		case p.call.aborted.Err() != nil:
			p.abort()
		case p.isDue(p.stallAt) && (failAt == nil || *p.stallAt <= *failAt):
			p.stall()
		case p.isDue(failAt):
			return p.fail()
		default:
			p.step()
		}
	}
	return ending{} // The last complete has ended the entry.
}

// A client that hangs up at a wrong index does not hide the fault.
func (p *playback) isAbandoned() bool {
	return !p.broken && (p.gone || p.stream.Context().Err() != nil)
}

// isDue holds after so many tokens, or else before the complete that would end the call.
func (p *playback) isDue(after *uint32) bool {
	if after == nil {
		return false
	}
	if !p.request.Stream {
		next := p.samples[len(p.samples)-p.open]
		return p.open == 1 || p.tokens+uint32(len(next.ids)) >= *after
	}
	isLast := p.open == 1 && !slices.ContainsFunc(p.samples, func(s *sample) bool { return s.sent < len(s.ids) })
	return isLast || p.tokens >= *after
}

// step sends the next chunk or complete.
func (p *playback) step() {
	s := p.next()
	p.current = s
	if !p.request.Stream || s.sent == len(s.ids) {
		if p.complete(s); p.open > 0 {
			p.sleep(p.rule.ChunkDelayS)
		}
		return
	}
	whole := p.rest
	if whole == 0 {
		whole = s.nextSize(p.rule.Chunks)
	}
	size := whole
	for _, after := range []*uint32{p.stallAt, failsAfter(p.rule)} {
		if after != nil {
			size = int(min(uint32(size), *after-p.tokens))
		}
	}
	p.rest = whole - size
	p.count(size)
	p.send(s.takeChunk(size))
	if s.sent < len(s.ids) { // A last chunk and its complete go together.
		p.sleep(p.rule.ChunkDelayS)
	}
}

// next prefers what the current sample owes, then the rule's order, and then takes the samples in turn.
func (p *playback) next() *sample {
	if s := p.current; s != nil && !s.complete && (p.rest > 0 || s.sent == len(s.ids)) {
		return s
	}
	for p.request.Stream && len(p.turns) > 0 {
		index := p.turns[0]
		p.turns = p.turns[1:]
		if index < uint32(len(p.samples)) && !p.samples[index].complete {
			return p.samples[index]
		}
	}
	at := 0
	if p.current != nil {
		at = int(p.current.index) + 1
	}
	for p.samples[at%len(p.samples)].complete {
		at++
	}
	return p.samples[at%len(p.samples)]
}

func (p *playback) complete(s *sample) {
	p.count(len(s.ids) - s.sent)
	p.open--
	repeats := p.rule.RepeatIndex != nil && *p.rule.RepeatIndex == s.index
	p.broken = p.broken || repeats || p.rule.UnknownIndex != nil
	// The entry ends first, so that a caller who has its result finds it ended.
	switch {
	case p.open > 0:
	case s.reason == "abort":
		p.record(ending{outcome: "aborted"})
	case p.broken:
		p.record(ending{outcome: "fault"})
	default:
		p.record(ending{outcome: "finished"})
	}
	response := s.takeComplete()
	p.send(response)
	if repeats {
		p.send(response)
	}
}

func (p *playback) count(tokens int) {
	p.tokens += uint32(tokens)
	p.w.mu.Lock()
	defer p.w.mu.Unlock()
	p.call.entry.OutputTokens = p.tokens
}

func (p *playback) send(response *sglangpb.GenerateResponse) {
	isFirst := !p.begun
	p.begun = true
	if index := p.rule.UnknownIndex; isFirst && index != nil && response.GetError() == nil {
		stray := proto.CloneOf(response)
		if chunk := stray.GetChunk(); chunk != nil {
			chunk.Index = *index
		} else {
			stray.GetComplete().Index = *index
		}
		p.broken = true
		p.send(stray)
	}
	response = &sglangpb.GenerateResponse{RequestId: p.request.RequestId, Response: response.Response}
	p.gone = p.gone || p.stream.Send(response) != nil
}

func (p *playback) sleep(seconds float64) {
	if seconds == 0 {
		return
	}
	select {
	case <-time.After(time.Duration(seconds * float64(time.Second))):
	case <-p.call.aborted.Done():
	case <-p.stream.Context().Done():
	}
}

func (p *playback) stall() {
	p.stallAt = nil
	p.w.mu.Lock()
	released := p.w.journal.stall(p.call)
	p.w.mu.Unlock()
	select {
	case <-released:
	case <-p.call.aborted.Done():
	case <-p.stream.Context().Done():
	}
	p.w.mu.Lock()
	defer p.w.mu.Unlock()
	p.call.resume()
}

func (p *playback) abort() {
	for _, s := range p.samples {
		if !s.complete {
			s.ids, s.reason = s.ids[:s.sent], "abort"
			p.complete(s)
		}
	}
}

func (p *playback) fail() ending {
	message := *cmp.Or(p.rule.Message, proto.String(defaultMessage))
	switch {
	case p.rule.Status != nil:
		return ending{"fault", message, status.Error(codes.Code(rpccode.Code_value[*p.rule.Status]), message)}
	case p.rule.Error != nil:
		p.send(&sglangpb.GenerateResponse{Response: &sglangpb.GenerateResponse_Error{Error: &sglangpb.GenerateError{
			Message: message, HttpStatusCode: strconv.Itoa(int(*p.rule.Error)),
		}}})
		return ending{outcome: "fault", message: message}
	case p.rule.DropAfterTokens != nil:
		return ending{outcome: "fault", err: errDrop}
	}
	return ending{outcome: "fault"}
}

// drop returns once the client has closed its end too.
func (p *playback) drop() error {
	if err := p.stream.Send(dropMessage()); err != nil {
		return err
	}
	<-p.stream.Context().Done()
	return status.Error(codes.Unavailable, defaultMessage)
}
