package scheduler

import (
	"math"
	"slices"
)

// A Protocol is a wire format together with the habits of the engine that speaks it. The names are
// those of sglang-ref-server's --protocol.
type Protocol string

const (
	// SGLang is this project's superset of the two revisions below it.
	SGLang Protocol = "sglang"
	// SGLangSMG is SGLang behind smg-grpc-servicer, which serves sglang from 0.5.10 on.
	SGLangSMG Protocol = "sglang-smg"
	// SGLang056 is the server built into sglang 0.5.3.post1 to 0.5.9.
	SGLang056 Protocol = "sglang-0.5.6"
	// SGLang053RC2 is sglang 0.5.3rc2 and 0.5.3.
	SGLang053RC2 Protocol = "sglang-0.5.3rc2"
	// VLLM is vLLM behind smg-grpc-servicer.
	VLLM Protocol = "vllm"

	// Detected only to be refused: it shares no useful numbering with the others.
	sglang053RC0 Protocol = "sglang-0.5.3rc0"
)

const (
	sglangService = "sglang.grpc.scheduler.SglangScheduler"
	vllmService   = "vllm.grpc.engine.VllmEngine"

	// SGLang takes any temperature below this for greedy.
	greedyBelow = 1e-6
)

// A dialect is what sets one protocol apart. RPCs are not listed: a name covers several releases,
// so only the server knows which it has.
type dialect struct {
	protocol Protocol
	service  string
	codec    codec
	lacks    []string // fields and arguments that it cannot carry, or ignores
	limits   limits

	greedyUpTo       int  // the largest N for which temperature 0 is greedy
	needsOneToken    bool // a token limit of 0 is refused or rewritten
	needsTokenLimit  bool // no token limit means 128
	refusesByAbort   bool // a refusal is a sample that ends with "abort" and no message
	placeholderModel bool // GetModelInfo holds constants
	healthPrompt     bool // HealthCheck may want a prompt
	chosenLeadsRows  bool // a top row is the chosen token, then the best others
	wholePrompt      bool // prompt logprobs always start at position 0
	unnamedEOS       bool // EOS and a finished constraint set no matched token
	failsByReason    bool // a failure can be a sample that ends with "error"
	lateFlushFails   bool // FlushCache reports a busy server as DEADLINE_EXCEEDED
}

// A limit of 0 is none.
type limits struct {
	minTemperature, temperature      float64
	topLogprobs, stops, stopTokenIDs int
}

var (
	lackedBySMG = []string{
		"Seed", "Priority", "CacheSalt", "Images", "InputEmbeds", "LogitProcessor", "HiddenStates", "Pair",
		"Extra.DataParallelRank", "Extra.LogMetrics", "Extra.Timestamp", "Extra.MmInputs without PixelValues", "after",
	}
	lackedByOld = slices.Concat(lackedBySMG, []string{
		"RepetitionPenalty", "TokenIDsLogprob", "RequireReasoning", "Extra.MmInputs",
	})
	lackedByVLLM = []string{
		"Priority", "CacheSalt", "InputEmbeds", "LogitProcessor", "HiddenStates", "LoRAID", "TokenIDsLogprob",
		"RequireReasoning", "StreamInterval", "CustomParams", "Pair", "Segments", "EmbedRequest.Images",
		"Extra.MmInputs", "Extra.DisaggregatedParams", "Extra.LogMetrics", "Extra.Timestamp",
		"ProfileOptions", "include", "after",
	}
)

var dialects = map[Protocol]*dialect{
	SGLang: {protocol: SGLang, service: sglangService, codec: sglangCodec{}, greedyUpTo: math.MaxInt},
	SGLangSMG: {
		protocol: SGLangSMG, service: sglangService, codec: sglangCodec{}, lacks: lackedBySMG,
		greedyUpTo: math.MaxInt, placeholderModel: true,
		refusesByAbort: true, // Through smg-grpc-servicer 0.8.0.
	},
	SGLang056: {
		protocol: SGLang056, service: sglangService, codec: sglangCodec{}, lacks: lackedByOld,
		greedyUpTo: math.MaxInt, placeholderModel: true, refusesByAbort: true, healthPrompt: true,
	},
	SGLang053RC2: {
		protocol: SGLang053RC2, service: sglangService, codec: rc2Codec{}, lacks: lackedByOld,
		needsOneToken: true, needsTokenLimit: true, placeholderModel: true, refusesByAbort: true, healthPrompt: true,
	},
	VLLM: {
		protocol: VLLM, service: vllmService, codec: vllmCodec{}, lacks: lackedByVLLM,
		limits:     limits{minTemperature: 0.01, temperature: 2, topLogprobs: 20, stops: 4, stopTokenIDs: 128},
		greedyUpTo: 1, needsOneToken: true, chosenLeadsRows: true, wholePrompt: true, unnamedEOS: true,
		failsByReason: true, lateFlushFails: true,
	},
}

func dialectOf(protocol Protocol) (*dialect, error) {
	if found := dialects[protocol]; found != nil {
		return found, nil
	}
	if protocol == sglang053RC0 {
		return nil, &UnsupportedError{
			Option: "any call", Protocol: protocol, Reason: "no client speaks that revision; use sglang 0.5.3 or later",
		}
	}
	return nil, invalidf("the protocol must be %s, %s, %s, %s or %s, got %q",
		SGLang, SGLangSMG, SGLang056, SGLang053RC2, VLLM, protocol)
}
