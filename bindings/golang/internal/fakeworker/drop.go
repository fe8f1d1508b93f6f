package fakeworker

import (
	"bytes"
	"net"

	"google.golang.org/grpc/credentials"
)

// gRPC queues messages and has no flush, so closing the socket from a handler would lose the last
// chunks. The handler queues this marker behind them, and the connection ends when it gets there.
const dropMarker = "drop-7c1e94b0d2a35f68"

// dropText holds the marker three times, so that one copy stays whole wherever frames and writes are
// cut.
const dropText = dropMarker + dropMarker + dropMarker + "."

// droppingCredentials make each connection a droppingConn, which must see bytes before TLS does.
type droppingCredentials struct {
	credentials.TransportCredentials
}

func (c droppingCredentials) ServerHandshake(socket net.Conn) (net.Conn, credentials.AuthInfo, error) {
	conn, info, err := c.TransportCredentials.ServerHandshake(socket)
	if err != nil {
		return nil, nil, err
	}
	return &droppingConn{Conn: conn, socket: socket.(*net.TCPConn)}, info, nil
}

// A droppingConn ends its output when dropMarker is written to it, and swallows whatever follows.
type droppingConn struct {
	net.Conn
	socket *net.TCPConn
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
	return len(data), c.socket.CloseWrite()
}
