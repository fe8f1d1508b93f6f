module example.com/sglang-scheduler/bindings/golang

go 1.23
