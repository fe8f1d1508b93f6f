module example.com/sglang-scheduler/bindings/golang/chat

go 1.26.0

require (
	// This version is below that of every commit, so the one that a user asks for wins.
	example.com/sglang-scheduler/bindings/golang v0.0.0-00010101000000-000000000000
	github.com/google/jsonschema-go v0.4.4
	go.uber.org/goleak v1.3.0
	golang.org/x/text v0.34.0
	google.golang.org/protobuf v1.36.12
)

require (
	github.com/clipperhouse/uax29/v2 v2.7.0 // indirect
	github.com/dlclark/regexp2/v2 v2.13.3 // indirect
	golang.org/x/net v0.51.0 // indirect
	golang.org/x/sys v0.43.0 // indirect
	google.golang.org/genproto/googleapis/rpc v0.0.0-20260226221140-a57be14db171 // indirect
	google.golang.org/grpc v1.81.1 // indirect
)

replace example.com/sglang-scheduler/bindings/golang => ../
