// Package dialect says, as data, how each protocol's engine behaves. Packages scheduler and text
// read it, so that neither has to test a protocol's name.
//
// docs/reference/revisions.md describes the same differences, and tests/golden/options.json holds
// the Go and Python clients to them.
package dialect

import (
	"math"
	"slices"
)

// A Dialect is what sets one protocol apart. It never changes, so goroutines may share it.
//
// It does not list RPCs. A protocol covers several releases, so only the server knows which it has.
type Dialect struct {
	// Name is the value of the protocol's constant in package scheduler.
	Name string
	// Service is the full name of the gRPC service.
	Service string

	// Lacks names the fields and arguments that the protocol cannot carry, or its engine ignores.
	Lacks []string
	// Extensions lists the options that work only if the server announces them.
	Extensions []Extension
	Limits     Limits

	// TakesText means that the server tokenizes a text prompt, and decodes the output.
	TakesText bool
	// OneSamplePerCall means that the client makes a call for each sample.
	OneSamplePerCall bool
	// CopiesNeedOwnIDs means that such a call would take over the output of an earlier one with its id.
	CopiesNeedOwnIDs bool
	// GreedyUpTo is the largest number of samples for which the engine takes temperature 0 as greedy.
	GreedyUpTo int
	// NeedsOneToken means that the engine refuses or rewrites a token limit of 0.
	NeedsOneToken bool
	// NeedsTokenLimit means that the engine stops after 128 tokens if it is given no limit.
	NeedsTokenLimit bool
	// HealthNeedsPrompt means that some releases fail a health check that has no prompt.
	HealthNeedsPrompt bool
	// OverrunsConstraint means that with IgnoreEOS the engine goes on past a constraint's end.
	OverrunsConstraint bool
	// LacksTagFormats means that some releases take a structural tag only as triggers and structures.
	LacksTagFormats bool
	// MayDelayConstraint means that a server with a reasoning parser starts every constraint after the
	// thinking block.
	MayDelayConstraint bool
	// MixesStreamedSamples means that a stream's samples cannot be told apart, so they are asked for whole.
	MixesStreamedSamples bool
	// AlwaysStreams means that a request cannot ask for whole samples.
	AlwaysStreams bool
	// ClientChecksIDs means that the server may not check token ids, so the client learns the
	// vocabulary's size.
	ClientChecksIDs bool
	// Unguarded means that requests reach SGLang's own engine unchecked, and a bad one may kill it.
	Unguarded bool
	// PartlyGuarded means that the server checks requests, but passes some that kill SGLang's engine.
	PartlyGuarded bool

	// RefusesByAbort means that a refusal may be a sample that ends with "abort" and no message.
	RefusesByAbort bool
	// FailsByReason means that a failure may be a sample that ends with "error".
	FailsByReason bool
	// ChosenLeadsRows means that a row of top logprobs has the chosen token, and then the best others.
	ChosenLeadsRows bool
	// ScoresWholePrompt means that prompt logprobs always start at position 0.
	ScoresWholePrompt bool
	// UnnamedEOS means that a sample which ends at EOS, or with its constraint, names no matched token.
	UnnamedEOS bool
	// PlaceholderModelInfo means that the model's sizes and token ids are reported as constants.
	PlaceholderModelInfo bool
	// OverstatesLongestPrompt means that GetModelInfo gives the shortest prompt that is refused.
	OverstatesLongestPrompt bool
	// LoadsTimeOut means that the releases which have GetLoads never answer it.
	LoadsTimeOut bool
	// BusyFlushTimesOut means that FlushCache reports a busy server as DEADLINE_EXCEEDED.
	BusyFlushTimesOut bool
}

// An Extension is an option that a server ignores in silence unless it announces Name.
type Extension struct{ Option, Name string }

// Limits holds the bounds that an engine puts on a request. Zero means that there is no bound.
type Limits struct {
	MinTemperature, MaxTemperature                    float64
	TopLogprobs, TokenIDsLogprob, Stops, StopTokenIDs int
	// The engine dies beyond these. DelayedStopTokenIDs applies with MinNewTokens, and leaves room for
	// the model's EOS ids.
	Biases, DelayedStopTokenIDs int
}

// MatchesStops reports whether a server with these settings can match so many stop strings. One
// that was started without a tokenizer can match none.
func (d *Dialect) MatchesStops(count int, serverArgs map[string]any) bool {
	if serverArgs["skip_tokenizer_init"] == true || slices.Contains(d.Lacks, "Stop") {
		return count == 0
	}
	return d.Limits.Stops == 0 || count <= d.Limits.Stops
}

// TakesTagFormats reports whether a server with these settings takes a structural tag with a format.
func (d *Dialect) TakesTagFormats(serverArgs map[string]any) bool {
	backend := serverArgs["grammar_backend"]
	return !d.LacksTagFormats && (!d.Unguarded || backend == nil || backend == "xgrammar")
}

// Named returns the dialect of the protocol with this name, or nil if there is none.
func Named(name string) *Dialect {
	for _, each := range all {
		if each.Name == name {
			return each
		}
	}
	return nil
}

// These are the services that the protocols belong to.
const (
	SGLangService        = "sglang.grpc.scheduler.SglangScheduler"
	VLLMService          = "vllm.grpc.engine.VllmEngine"
	SGLangAPIService     = "sglang.api.v1.SglangService"
	VLLMInferenceService = "vllm.Inference"
	VLLMControlService   = "vllm.Control"
)

// These are the names of the extensions. The first four are also keys of SGLang's custom_params.
const (
	SamplingSeed = "sampling_seed"
	Priority     = "priority"
	CacheSalt    = "cache_salt"
	ExpertsFrom  = "routed_experts_start_len"
	ImageData    = "image_data"
	MediaRefs    = "media_refs"
)

var (
	lackedBySMG = []string{
		"Seed", "Priority", "CacheSalt", "Images", "InputEmbeds", "LogitProcessor", "HiddenStates", "RoutedExperts", "Pair",
		"Extra.DataParallelRank", "Extra.LogMetrics", "Extra.Timestamp", "Extra.MmInputs without PixelValues", "after",
	}
	lackedBeforeSMG = slices.Concat(lackedBySMG, []string{
		"RepetitionPenalty", "TokenIDsLogprob", "RequireReasoning", "CustomParams", "Extra.MmInputs",
	})
	// The engine dies of any stop string.
	lackedByRC2 = slices.Concat(lackedBeforeSMG, []string{"Stop", "LogitBias", "StreamInterval"})
	lackedByRC0 = slices.Concat(lackedBeforeSMG, []string{
		"StructuralTag", "PromptLogprobsFrom", "PromptLogprobs", "TopLogprobs", "Logprobs", "Extra.DisaggregatedParams",
		"Stop", "LogitBias", "StreamInterval",
	})
	lackedByVLLM = []string{
		"Priority", "CacheSalt", "InputEmbeds", "LogitProcessor", "HiddenStates", "RoutedExperts", "LoRAID", "TokenIDsLogprob",
		"RequireReasoning", "StreamInterval", "CustomParams", "Pair", "Segments", "EmbedRequest.Images",
		"Extra.DisaggregatedParams", "Extra.LogMetrics", "Extra.Timestamp",
		"ProfileOptions", "include", "after",
	}
	lackedByNative = []string{
		"Priority", "InputEmbeds", "LogitProcessor", "HiddenStates", "RoutedExperts", "LoRA.Name",
		"Extra.MmInputs", "Extra.DisaggregatedParams", "Extra.DataParallelRank", "Extra.LogMetrics", "Extra.Timestamp",
	}
	lackedByAPIV1      = slices.Concat(lackedByNative, []string{"Images"})
	lackedByVLLMNative = slices.Concat(lackedByNative, []string{"RequireReasoning", "CustomParams", "LoRA.Pinned"})

	vllmLimits = Limits{
		MinTemperature: 0.01, MaxTemperature: 2, TopLogprobs: 20, TokenIDsLogprob: 256, Stops: 4, StopTokenIDs: 128,
		Biases: 1024, DelayedStopTokenIDs: 120,
	}
)

var all = []*Dialect{
	{
		Name: "sglang", Service: SGLangService, GreedyUpTo: math.MaxInt,
		Extensions: []Extension{
			{"Seed", SamplingSeed}, {"Priority", Priority}, {"CacheSalt", CacheSalt}, {"Images", ImageData},
			{"RoutedExperts", ExpertsFrom},
		},
	},
	{
		Name: "sglang-smg", Service: SGLangService, Lacks: lackedBySMG,
		GreedyUpTo: math.MaxInt, PlaceholderModelInfo: true,
		ClientChecksIDs: true, Unguarded: true, OverstatesLongestPrompt: true, OverrunsConstraint: true,
		RefusesByAbort: true, // smg-grpc-servicer does so up to 0.8.0.
	},
	{
		Name: "sglang-0.5.6", Service: SGLangService, Lacks: lackedBeforeSMG, LacksTagFormats: true,
		GreedyUpTo: math.MaxInt, PlaceholderModelInfo: true, RefusesByAbort: true, HealthNeedsPrompt: true,
		ClientChecksIDs: true, Unguarded: true, OverstatesLongestPrompt: true, LoadsTimeOut: true, OverrunsConstraint: true,
	},
	{
		Name: "sglang-0.5.3rc2", Service: SGLangService, Lacks: lackedByRC2, LacksTagFormats: true, MixesStreamedSamples: true,
		NeedsOneToken: true, NeedsTokenLimit: true, PlaceholderModelInfo: true, RefusesByAbort: true, HealthNeedsPrompt: true,
		ClientChecksIDs: true, Unguarded: true, OverstatesLongestPrompt: true, LoadsTimeOut: true, OverrunsConstraint: true,
	},
	{
		Name: "sglang-0.5.3rc0", Service: SGLangService, Lacks: lackedByRC0, LacksTagFormats: true, AlwaysStreams: true,
		OneSamplePerCall: true, CopiesNeedOwnIDs: true,
		NeedsOneToken: true, NeedsTokenLimit: true, RefusesByAbort: true, HealthNeedsPrompt: true,
		ClientChecksIDs: true, Unguarded: true, OverrunsConstraint: true,
	},
	{
		Name: "vllm", Service: VLLMService, Lacks: lackedByVLLM, MayDelayConstraint: true,
		Extensions: []Extension{{"Images", MediaRefs}},
		Limits:     vllmLimits,
		GreedyUpTo: 1, NeedsOneToken: true, ChosenLeadsRows: true, ScoresWholePrompt: true, UnnamedEOS: true,
		FailsByReason: true, BusyFlushTimesOut: true, OverrunsConstraint: true,
		ClientChecksIDs: true, OverstatesLongestPrompt: true,
	},
	{
		Name: "sglang-api-v1", Service: SGLangAPIService, Lacks: lackedByAPIV1, Limits: Limits{Stops: 32}, PartlyGuarded: true,
		TakesText: true, OneSamplePerCall: true, GreedyUpTo: math.MaxInt, OverrunsConstraint: true, ClientChecksIDs: true,
	},
	{
		Name: "vllm-native", Service: VLLMInferenceService, Lacks: lackedByVLLMNative, MayDelayConstraint: true, Limits: vllmLimits,
		TakesText: true, OneSamplePerCall: true, GreedyUpTo: math.MaxInt, OverrunsConstraint: true,
		NeedsOneToken: true, ScoresWholePrompt: true, UnnamedEOS: true, ClientChecksIDs: true,
	},
}
