module example.com/sglang-scheduler/bindings/golang/examples/gateway

go 1.26.0

require (
	example.com/sglang-scheduler/bindings/golang v0.0.0
	example.com/sglang-scheduler/bindings/golang/chat v0.0.0
	go.uber.org/goleak v1.3.0
	google.golang.org/grpc v1.81.1
)

require (
	github.com/clipperhouse/uax29/v2 v2.7.0 // indirect
	github.com/dlclark/regexp2/v2 v2.13.3 // indirect
	github.com/google/jsonschema-go v0.4.4 // indirect
	golang.org/x/net v0.51.0 // indirect
	golang.org/x/sys v0.43.0 // indirect
	golang.org/x/text v0.34.0 // indirect
	google.golang.org/genproto/googleapis/rpc v0.0.0-20260226221140-a57be14db171 // indirect
	google.golang.org/protobuf v1.36.12 // indirect
)

replace (
	example.com/sglang-scheduler/bindings/golang => ../..
	example.com/sglang-scheduler/bindings/golang/chat => ../../chat
)
