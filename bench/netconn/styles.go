package main

import (
	"io"
	"slices"
)

func streamClient(c conn, message []byte) func() error {
	return func() error {
		_, err := c.Write(message)
		return err
	}
}

func streamServer(c conn, buffer []byte) error {
	for {
		if _, err := io.ReadFull(c, buffer); err != nil {
			return err
		}
	}
}

func pingPongClient(c conn, message []byte) func() error {
	return func() error {
		if _, err := c.Write(message); err != nil {
			return err
		}
		_, err := io.ReadFull(c, message)
		return err
	}
}

func pingPongServer(c conn, buffer []byte) error {
	for {
		if _, err := io.ReadFull(c, buffer); err != nil {
			return err
		}
		if _, err := c.Write(buffer); err != nil {
			return err
		}
	}
}

// A transport uses a connection as gRPC does: one goroutine is always reading, another
// writes, and calls are made and served on others again.
type transport struct {
	out    chan []byte
	failed chan error
}

func startTransport(c conn, buffer []byte, arrived func(t transport, message []byte)) transport {
	t := transport{out: make(chan []byte, 1), failed: make(chan error, 2)}
	go func() {
		for {
			if _, err := io.ReadFull(c, buffer); err != nil {
				t.failed <- err
				return
			}
			arrived(t, slices.Clone(buffer))
		}
	}()
	go func() {
		for message := range t.out {
			if _, err := c.Write(message); err != nil {
				t.failed <- err
				return
			}
		}
	}()
	return t
}

func callClient(c conn, message []byte) func() error {
	replies := make(chan []byte, 1)
	t := startTransport(c, make([]byte, len(message)), func(_ transport, reply []byte) { replies <- reply })
	return func() error {
		t.out <- message
		select {
		case message = <-replies:
			return nil
		case err := <-t.failed:
			return err
		}
	}
}

func callServer(c conn, buffer []byte) error {
	t := startTransport(c, buffer, func(t transport, request []byte) {
		go func() { t.out <- request }()
	})
	return <-t.failed
}
