package cm_test

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/net/nettest"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

func streamPair(tb testing.TB, a, b *side) (client, server *cm.Stream) {
	tb.Helper()
	l := must(b.ListenStream(b.at(0).String()))(tb)
	defer l.Close()
	client = must(a.DialStream(patiently(tb), l.Addr().String()))(tb)
	return client, must(l.Accept())(tb).(*cm.Stream)
}

func TestStreamIsANetConn(t *testing.T) {
	a, b := startSides(t)
	nettest.TestConn(t, func() (net.Conn, net.Conn, func(), error) {
		client, server := streamPair(t, a, b)
		return client, server, func() { _, _ = client.Close(), server.Close() }, nil
	})
}

// echoThrough writes size bytes in pieces of every size, half-closes, and expects them back.
func echoThrough(t *testing.T, client, server *cm.Stream, size int) {
	t.Helper()
	sent := make([]byte, size)
	pattern.Seed(1).Fill(sent)
	deadline := time.Now().Add(xrocetest.Patience)
	check(t, client.SetDeadline(deadline))
	check(t, server.SetDeadline(deadline))
	var workers sync.WaitGroup
	defer workers.Wait()
	report := func(err error) {
		if err != nil {
			t.Error(err)
		}
	}
	workers.Go(func() {
		_, err := io.Copy(server, server)
		report(err)
		report(server.Close())
	})
	workers.Go(func() {
		random := rand.New(rand.NewPCG(1, 2))
		for rest := sent; len(rest) > 0; {
			n, err := client.Write(rest[:min(len(rest), 1+random.IntN(1<<random.IntN(18)))])
			if rest = rest[n:]; err != nil {
				report(err)
				return
			}
		}
		report(client.CloseWrite())
	})
	if got := must(io.ReadAll(client))(t); !bytes.Equal(got, sent) {
		t.Errorf("%d bytes came back as %d others", len(sent), len(got))
	}
	_, err := client.Write([]byte{1})
	wantError(t, err, syscall.EPIPE)
	check(t, client.Close())
}

func wantNoRNR(t *testing.T, sides ...*side) {
	t.Helper()
	for _, s := range sides {
		if count, counted := must(s.agent.Counters())(t)["nak_rnr"]; !counted || count != 0 {
			t.Errorf("%d RNR NAKs were sent (counted: %t)", count, counted)
		}
	}
}

func TestStreamEcho(t *testing.T) {
	a, b := startSides(t)
	client, server := streamPair(t, a, b)
	echoThrough(t, client, server, 16<<20)
	wantNoRNR(t, a, b)
}

func TestStreamOverLoss(t *testing.T) {
	bridge := testenv.StartBridge(t, 2, testenv.Options{})
	var sides [2]*side
	for i, host := range bridge.Hosts {
		sides[i] = openSide(t, host, xrocetest.Attach(t, host, agent.Config{}))
	}
	check(t, bridge.SetLoss(0.02))
	client, server := streamPair(t, sides[0], sides[1])
	echoThrough(t, client, server, 1<<20)
	if must(bridge.Lost())(t) == 0 {
		t.Error("the bridge lost nothing")
	}
}

func TestStreamWaitsForAnIdleReader(t *testing.T) {
	a, b := startSides(t)
	for _, size := range []int{1, 1 << 20} {
		client, server := streamPair(t, a, b)
		check(t, client.SetWriteDeadline(time.Now().Add(50*time.Millisecond)))
		written, err := 0, error(nil)
		for err == nil {
			var n int
			n, err = client.Write(make([]byte, size))
			written += n
		}
		wantError(t, err, os.ErrDeadlineExceeded)
		// Closing needs nothing of the reader, who still gets every byte.
		check(t, client.Close())
		if got := must(io.Copy(io.Discard, server))(t); int(got) != written {
			t.Errorf("wrote %d bytes, and %d arrived", written, got)
		}
		check(t, server.Close())
	}
	wantNoRNR(t, a, b)
}

func TestStreamRefusesOtherProtocols(t *testing.T) {
	a, b := startSides(t)
	must(b.ListenStream(":7471"))(t)
	_, err := a.Dial(patiently(t), b.at(7471).String(), a.newQP(t, verbs.RC), cm.Options{})
	wantError(t, err, syscall.ECONNREFUSED)
}

func BenchmarkStreamWrite(b *testing.B) {
	from, to := startSides(b)
	for _, size := range []int{64, 4 << 10, 1 << 20} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			client, server := streamPair(b, from, to)
			var reader sync.WaitGroup
			reader.Go(func() {
				for buffer, err := make([]byte, 256<<10), error(nil); err == nil; {
					_, err = server.Read(buffer)
				}
				_ = server.Close()
			})
			buffer := make([]byte, size)
			b.SetBytes(int64(size))
			for b.Loop() {
				if _, err := client.Write(buffer); err != nil {
					b.Fatal(err)
				}
			}
			check(b, client.Close())
			reader.Wait()
		})
	}
}

func BenchmarkStreamRoundTrip(b *testing.B) {
	from, to := startSides(b)
	client, server := streamPair(b, from, to)
	go func() { _, _ = io.Copy(server, server) }()
	buffer := make([]byte, 64)
	for b.Loop() {
		_, err := client.Write(buffer)
		if err == nil {
			_, err = io.ReadFull(client, buffer)
		}
		if err != nil {
			b.Fatal(err)
		}
	}
}
