// Command driver lets Python's tests run the Go clients against a server that they control.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"

	"example.com/sglang-scheduler/bindings/golang/admin"
	"example.com/sglang-scheduler/bindings/golang/scheduler"
	"example.com/sglang-scheduler/bindings/golang/text"
)

var (
	target   = flag.String("target", "", "host:port")
	apiKey   = flag.String("api-key", "", "the server's key")
	caFile   = flag.String("tls-ca", "", "PEM roots, which turn TLS on")
	certFile = flag.String("tls-cert", "", "the client's certificate")
	keyFile  = flag.String("tls-key", "", "its private key")
	outlive  = flag.Bool("outlive", false, "stream until the server dies, then generate once it is back")

	short = scheduler.Request{InputIDs: []uint32{1}, MaxNewTokens: scheduler.Ptr(2), IgnoreEOS: true}
)

func main() {
	flag.Parse()
	ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
	defer cancel()
	options := dialOptions()
	client := must(scheduler.Dial(*target,
		scheduler.WithAPIKey(*apiKey), scheduler.WithMaxRetries(0), scheduler.WithDialOptions(options...)))
	if *outlive {
		outliveServer(ctx, client)
		return
	}
	_, err := client.Generate(ctx, short)
	fmt.Printf("%v %v %+v\n", status.Code(err), err, client)
	_, err = text.Dial(ctx, *target, text.WithAPIKey(*apiKey), text.WithDialOptions(options...))
	fmt.Println(status.Code(err), err)
	_, err = must(admin.Dial(*target, append(options, admin.WithAPIKey(*apiKey))...)).Journal(ctx)
	fmt.Println(status.Code(err), err)
}

func outliveServer(ctx context.Context, client *scheduler.Client) {
	endless := scheduler.Request{InputIDs: []uint32{1}, MaxNewTokens: scheduler.Ptr(scheduler.UntilContextFull), IgnoreEOS: true}
	heard := 0
	for event, err := range client.Stream(ctx, endless) {
		if failure := new(scheduler.ServerError); errors.As(err, &failure) {
			fmt.Println(failure.Code, heard, len(failure.Partial.Completions[0].TokenIDs))
		} else if heard += len(event.TokenIDs); heard == len(event.TokenIDs) {
			fmt.Println("streaming")
		}
	}
	if err := client.WaitUntilReady(ctx); err != nil {
		log.Fatal(err)
	}
	fmt.Println(must(client.Generate(ctx, short)).Usage.CompletionTokens)
}

func dialOptions() []grpc.DialOption {
	if *caFile == "" {
		return nil
	}
	config := &tls.Config{RootCAs: x509.NewCertPool()}
	config.RootCAs.AppendCertsFromPEM(must(os.ReadFile(*caFile)))
	if *certFile != "" {
		config.Certificates = []tls.Certificate{must(tls.LoadX509KeyPair(*certFile, *keyFile))}
	}
	return []grpc.DialOption{grpc.WithTransportCredentials(credentials.NewTLS(config))}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
