// Netconn is one end of the benchmark's net.Conn rows, over RDMA or TCP. With an
// address it is the client, and prints how many messages it sent, and how many a second.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"time"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/verbs/cm"
)

const (
	port     = "7471"
	contents = pattern.Seed(1)
)

type conn interface {
	net.Conn
	CloseWrite() error
}

// A style is the two ends of one way to use a connection.
type style struct {
	// client returns a function that sends the message once.
	client func(c conn, message []byte) func() error
	server func(c conn, buffer []byte) error
}

var styles = map[string]style{
	"stream":    {streamClient, streamServer},
	"ping-pong": {pingPongClient, pingPongServer},
	"call":      {callClient, callServer},
}

func main() {
	log.SetFlags(0)
	tcp := flag.Bool("tcp", false, "use TCP")
	name := flag.String("style", "stream", "stream, ping-pong or call")
	size := flag.Int("size", 1<<20, "the `bytes` of a message")
	duration := flag.Duration("time", time.Second, "how long the client runs")
	flag.Parse()
	s, known := styles[*name]
	if !known || *size < 1 || flag.NArg() > 1 {
		log.Fatal("netconn: give flags and at most an address; see -help")
	}
	if err := run(s, *tcp, flag.Arg(0), make([]byte, *size), *duration); err != nil {
		log.Fatalf("netconn: %v", err)
	}
}

func run(s style, tcp bool, server string, buffer []byte, duration time.Duration) (err error) {
	var host *cm.Host
	if !tcp {
		if host, err = cm.Open(); err != nil {
			return err
		}
		defer host.Close()
	}
	c, err := connect(host, server)
	if err != nil {
		return err
	}
	defer c.Close()
	if server == "" {
		if err := s.server(c, buffer); !errors.Is(err, io.EOF) {
			return err
		}
		return contents.Check(buffer)
	}
	contents.Fill(buffer)
	send, start, count := s.client(c, buffer), time.Now(), 0
	for ; time.Since(start) < duration; count++ {
		if err := send(); err != nil {
			return err
		}
	}
	// The server closes once it has read everything.
	if err := c.CloseWrite(); err != nil {
		return err
	}
	if _, err := io.Copy(io.Discard, c); err != nil {
		return err
	}
	_, err = fmt.Printf("messages per-second\n%d %.1f\n", count, float64(count)/time.Since(start).Seconds())
	return err
}

// connect dials the server or, without one, accepts one connection. With no host it uses TCP.
func connect(host *cm.Host, server string) (_ conn, err error) {
	address := net.JoinHostPort(server, port)
	var c net.Conn
	var listener net.Listener
	switch {
	case host == nil && server != "":
		c, err = net.Dial("tcp", address)
	case server != "":
		c, err = host.DialStream(context.Background(), address)
	case host == nil:
		listener, err = net.Listen("tcp", address)
	default:
		listener, err = host.ListenStream(address)
	}
	if err == nil && server == "" {
		defer listener.Close()
		c, err = listener.Accept()
	}
	if err != nil {
		return nil, err
	}
	return c.(conn), nil
}
