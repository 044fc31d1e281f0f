package rsocket

import (
	"testing"

	"golang.org/x/sys/unix"
)

func TestTransfersDoNotAllocate(t *testing.T) {
	a, b := startSides(t)
	client, server := a.connect(t, b.listen(t))
	buffer, fds := make([]byte, 3000), []unix.PollFd{{Fd: int32(server.FD()), Events: unix.POLLIN}}
	allocations := testing.AllocsPerRun(200, func() {
		for sent, got := 0, 0; got < len(buffer); {
			n, _ := client.Send(buffer[sent:]) // EAGAIN, while credit is on its way
			sent += n
			if ready, _ := b.Poll(fds); ready > 0 {
				n, err := server.Recv(buffer)
				check(t, err)
				got += n
			}
		}
	})
	if allocations > 0 {
		t.Errorf("a round made %v allocations", allocations)
	}
}

// TestChurn closes sockets at every stage, while one connection goes on beside them.
func TestChurn(t *testing.T) {
	a, b := startSides(t)
	listener := b.listen(t)
	client, server := a.connect(t, listener)
	for round := range 30 {
		doomed, early := b.listen(t), must(a.NewSocket(false))(t)
		wantError(t, early.Connect(doomed.LocalAddr()), unix.EINPROGRESS)
		if round%3 > 0 {
			awaitEvents(t, early, Writable)
		}
		first, second := early, doomed
		if round%2 > 0 {
			first, second = doomed, early
		}
		check(t, first.Close())
		must(client.Send([]byte{byte(round)}))(t)
		check(t, second.Close())

		got := make([]byte, 2)
		awaitEvents(t, server, Readable)
		if n := must(server.Recv(got))(t); n != 1 || got[0] != byte(round) {
			t.Fatalf("round %d read %v", round, got[:n])
		}
	}
	for _, s := range []*Socket{client, server} {
		s.locked(func() {
			if q := s.conn.queue; len(q.conns) != 1 || q.reserved != s.conn.completions() {
				t.Errorf("%d connections are left, with room for %d completions", len(q.conns), q.reserved)
			}
		})
	}
}
