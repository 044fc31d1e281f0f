package rsocket

import (
	"bytes"
	"crypto/rand"
	"errors"
	"slices"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/xrocetest"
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

// sendAll and recvAll are the loops of a blocking call.
func sendAll(t *testing.T, s *Socket, p []byte) {
	for len(p) > 0 {
		awaitEvents(t, s, Writable)
		n, err := s.Send(p)
		if !errors.Is(err, unix.EAGAIN) {
			check(t, err)
		}
		p = p[n:]
	}
}

func recvAll(t *testing.T, s *Socket) (all []byte) {
	for buffer := make([]byte, 1777); ; {
		awaitEvents(t, s, Readable)
		n := must(s.Recv(buffer))(t)
		if n == 0 {
			return all
		}
		all = append(all, buffer[:n]...)
	}
}

// TestStreams sends both ways at once through the smallest windows, with messages as
// immediates and as SENDs.
func TestStreams(t *testing.T) {
	for name, start := range map[string]func(testing.TB) (a, b side){"RoCE": startSides, "iWARP": startIWARPSides} {
		t.Run(name, func(t *testing.T) {
			a, b := start(t)
			listener := b.listen(t)
			for _, smallest := range []setting{sendBuffer, recvBuffer, sendDepth, recvDepth} {
				setOption(t, listener, smallest, 0)
			}
			client, server := a.connect(t, listener)
			data, mapped := make([]byte, 200_000), make([]byte, 1000)
			rand.Read(data)

			check(t, server.Map(mapped, 5, true))
			xrocetest.Eventually(t, "the mapping to arrive", func() bool {
				return must(client.WriteAt(data[:len(mapped)], 5))(t) > 0
			})
			var ends sync.WaitGroup
			for _, s := range []*Socket{client, server} {
				ends.Go(func() {
					for part := range slices.Chunk(data, 211) {
						sendAll(t, s, part)
					}
					check(t, s.Shutdown(false, true))
				})
				ends.Go(func() {
					if got := recvAll(t, s); !bytes.Equal(got, data) {
						t.Errorf("%d bytes came, and are not the %d that were sent", len(got), len(data))
					}
				})
			}
			ends.Wait()
			if !bytes.Equal(mapped, data[:len(mapped)]) {
				t.Error("the mapping does not hold what was written")
			}
		})
	}
}
