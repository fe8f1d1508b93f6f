package scheduler

import (
	"example.com/sglang-scheduler/bindings/golang/internal/dialect"
)

// A Protocol is a wire format together with the behaviour of the engine that speaks it. The names
// are those of sglang-ref-server's --protocol.
type Protocol string

const (
	// SGLang is the protocol of sglang-ref-server, a superset of [SGLangSMG] and [SGLang056].
	SGLang Protocol = "sglang"
	// SGLangSMG is SGLang behind smg-grpc-servicer, which serves sglang from 0.5.10 on.
	SGLangSMG Protocol = "sglang-smg"
	// SGLang056 is the server built into sglang 0.5.3.post1 to 0.5.9.
	SGLang056 Protocol = "sglang-0.5.6"
	// SGLang053RC2 is sglang 0.5.3rc2 and 0.5.3.
	SGLang053RC2 Protocol = "sglang-0.5.3rc2"
	// SGLang053RC0 is sglang 0.5.3rc0, the first revision. It has no logprobs.
	SGLang053RC0 Protocol = "sglang-0.5.3rc0"
	// VLLM is vLLM behind smg-grpc-servicer.
	VLLM Protocol = "vllm"
	// SGLangAPIV1 is SGLang's own service, sglang.api.v1, which is the only one of sglang 1.0.1.
	SGLangAPIV1 Protocol = "sglang-api-v1"
	// VLLMNative is vLLM's own pair of services, vllm.Inference and vllm.Control.
	VLLMNative Protocol = "vllm-native"
)

// codecs has an entry for each protocol that the client speaks. Package dialect has the other half.
var codecs = map[Protocol]codec{
	SGLang:       sglangCodec{},
	SGLangSMG:    sglangCodec{},
	SGLang056:    sglangCodec{},
	SGLang053RC2: rc2Codec{},
	SGLang053RC0: rc0Codec{},
	VLLM:         vllmCodec{},
	SGLangAPIV1:  sglangAPICodec{},
	VLLMNative:   vllmNativeCodec{},
}

// lookUp returns what the client needs to speak protocol, or an error if it cannot.
func lookUp(protocol Protocol) (*dialect.Dialect, codec, error) {
	if found := codecs[protocol]; found != nil {
		return dialect.Named(string(protocol)), found, nil
	}
	if protocol == "sglang-http" {
		return nil, nil, invalidf("the Go client speaks only gRPC, and not the protocol %s", protocol)
	}
	return nil, nil, invalidf("the protocol must be %s, %s, %s, %s, %s, %s, %s or %s, got %q",
		SGLang, SGLangSMG, SGLang056, SGLang053RC2, SGLang053RC0, SGLangAPIV1, VLLMNative, VLLM, protocol)
}
