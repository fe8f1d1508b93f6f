package admin_test

import (
	"log"

	"example.com/sglang-scheduler/bindings/golang/internal/fakeworker"
)

func startWorker() (address string, stop func()) {
	server, err := fakeworker.Serve("127.0.0.1:0", fakeworker.Defaults())
	if err != nil {
		log.Fatal(err)
	}
	return server.Address(), server.Kill
}
