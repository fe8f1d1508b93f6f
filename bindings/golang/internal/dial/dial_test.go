package dial

import (
	"net"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"example.com/sglang-scheduler/bindings/golang/internal/testserver"
)

// Go reads the proxy variables once, so no other test of this package may connect.
func TestThisMachineIsReachedWithoutTheProxy(t *testing.T) {
	proxy, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer proxy.Close()
	go func() { // It hangs up on every caller.
		for conn, err := proxy.Accept(); err == nil; conn, err = proxy.Accept() {
			conn.Close()
		}
	}()
	t.Setenv("HTTPS_PROXY", "http://"+proxy.Addr().String())
	t.Setenv("NO_PROXY", "")
	t.Setenv("no_proxy", "")
	_, port, _ := net.SplitHostPort(testserver.Serve(t, testserver.Answers{}.Server()))
	for _, host := range []string{"127.0.0.1", "localhost", "0.0.0.0", "dns:///0.0.0.0", "grpc://0.0.0.0"} {
		conn, err := Worker(host+":"+port, nil)
		if err != nil {
			t.Fatal(err)
		}
		if err := conn.Invoke(t.Context(), "/a/b", &emptypb.Empty{}, &emptypb.Empty{}); status.Code(err) != codes.Unimplemented {
			t.Errorf("%s: got %v", host, err)
		}
		conn.Close()
	}
}

func TestOnlyThisMachineIsLocal(t *testing.T) {
	for target, want := range map[string]bool{
		"127.8.0.1:1": true, "[::1]:1": true, "[::]:1": true, "[::ffff:127.0.0.1]:1": true, "::1": true, ":1": true,
		"LocalHost.:1": true, "a.localhost": true, "dns:localhost:1": true,
		"192.0.2.1:1": false, "[2001:db8::1]:1": false, "localhost.example:1": false, "notlocalhost:1": false,
		"dns://127.0.0.1/worker.example:1": false,
	} {
		if isLocal(target) != want {
			t.Errorf("%s: want %v", target, want)
		}
	}
}
