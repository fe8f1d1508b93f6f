package fakeworker

import (
	"bytes"
	"net"
	"strings"

	"example.com/sglang-scheduler/bindings/golang/gen/sglang"
)

// gRPC queues messages and has no flush, so closing the socket from a handler would lose the last
// chunks. The handler queues this marker behind them, and the connection ends when it gets there.
const dropMarker = "drop-7c1e94b0d2a35f68"

// dropMessage holds the marker three times, so that one copy stays whole wherever frames and writes
// are cut.
func dropMessage() *sglangpb.GenerateResponse {
	return &sglangpb.GenerateResponse{RequestId: strings.Repeat(dropMarker, 3) + "."}
}

// A droppingListener makes each connection a droppingConn.
type droppingListener struct{ net.Listener }

func (l droppingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return &droppingConn{Conn: conn}, nil
}

// A droppingConn ends its output when dropMarker is written to it, and swallows whatever follows.
type droppingConn struct {
	net.Conn
	// dropped needs no lock, since gRPC writes from one goroutine at a time.
	dropped bool
}

func (c *droppingConn) Write(data []byte) (int, error) {
	if c.dropped {
		return len(data), nil
	}
	before, _, found := bytes.Cut(data, []byte(dropMarker))
	if written, err := c.Conn.Write(before); err != nil || !found {
		return written, err
	}
	c.dropped = true
	// A full close could reset the connection, and take unread chunks with it.
	return len(data), c.Conn.(*net.TCPConn).CloseWrite()
}
