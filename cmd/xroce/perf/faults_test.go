package perf

import (
	"io"
	"net"
	"regexp"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/xroce/xroce/cmd/xroce/perf/handshake"
	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
)

func TestDifferingOptionsAreNamed(t *testing.T) {
	r := newRig(t)
	test := Test{Verb: Send}
	for flag, o := range map[string]Options{
		"the test": {Test: Test{Send, true}},
		"-s":       {Test: test, Size: new(8)},
		"-a":       {Test: test, AllSizes: true},
		"-n":       {Test: test, Iterations: 7},
		"-D":       {Test: test, Duration: time.Second},
		"-q":       {Test: test, QPCount: 2},
		"-b":       {Test: test, Bidirectional: true},
		"-c":       {Test: test, Connection: UC},
		"-g":       {Test: test, Multicast: true},
		"--verify": {Test: test, Verify: true},
	} {
		client, server := r.runApart(t, o, Options{Test: test})
		wantError(t, "client", client.err, flag+" ")
		wantError(t, "server", server.err, flag+" ")
	}
}

func TestEachEndHasItsOwnMemoryAndMTU(t *testing.T) {
	o := Options{Test: Test{Verb: Write}, Iterations: 10, Verify: true}
	other := o
	other.Memory, other.MTU = HeapMemory, 512
	client, server := newRig(t).runApart(t, o, other)
	if client.err != nil || server.err != nil || client.results[0].MTU != 512 {
		t.Errorf("client: %+v\nserver: %+v", client, server)
	}
}

func TestMixedIPVersions(t *testing.T) {
	test := Test{Verb: Write}
	client, server := newRig(t).runApart(t, Options{Test: test, IPv6: true}, Options{Test: test})
	wantError(t, "client", client.err, "--ipv6")
	wantError(t, "server", server.err, "--ipv6")
}

func TestServerOutlastsAPortCheck(t *testing.T) {
	r, server := newRig(t), Options{Test: Test{Verb: Write}, Iterations: 1}
	served := make(chan outcome, 1)
	go func() { served <- runOn(t.Context(), r.B, r.server, server) }()
	client := server
	client.Server, client.Port = r.B.IPv4.String(), DefaultPort
	xrocetest.Do(t, r.A.Namespace, func() error {
		conn, err := overTCP{options: client}.dial(t.Context())
		if err != nil {
			return err
		}
		return conn.Close()
	})
	if err := runOn(t.Context(), r.A, r.client, client).err; err != nil {
		t.Fatal(err)
	}
	if err := (<-served).err; err != nil {
		t.Error(err)
	}
}

// keyAddress matches a key up to the last digit of its address.
var keyAddress = regexp.MustCompile(`(:[0-9a-f]{8}:[0-9a-f]{15})0:`)

// misdirect relays one handshake, but moves the server's buffer eight bytes on.
func misdirect(t *testing.T, host *testenv.Host, port int) {
	t.Helper()
	var listener net.Listener
	xrocetest.Do(t, host.Namespace, func() (err error) {
		listener, err = net.Listen("tcp4", ":"+strconv.Itoa(port))
		return err
	})
	var relays sync.WaitGroup
	t.Cleanup(func() {
		_ = listener.Close()
		relays.Wait()
	})
	relays.Go(func() {
		client, err := listener.Accept()
		if err != nil {
			t.Error(err)
			return
		}
		defer client.Close()
		var server net.Conn
		if err := host.Do(func() (err error) {
			server, err = overTCP{options: Options{Server: host.IPv4.String(), Port: DefaultPort}}.dial(t.Context())
			return err
		}); err != nil {
			t.Error(err)
			return
		}
		relays.Go(func() {
			_, _ = io.Copy(server, client)
			_ = server.Close()
		})
		for buffer := make([]byte, 4096); err == nil; {
			var n int
			n, err = server.Read(buffer)
			_, _ = client.Write(keyAddress.ReplaceAll(buffer[:n], []byte("${1}8:")))
		}
	})
}

func TestVerifyFindsMisplacedData(t *testing.T) {
	r := newRig(t)
	for _, verb := range []Verb{Write, Read, Atomic} {
		t.Run(string(verb), func(t *testing.T) {
			server := Options{Test: Test{Verb: verb}, Size: new(8), Iterations: 10, Verify: true}
			client := server
			client.Port = DefaultPort + 1
			misdirect(t, r.B, client.Port)
			a, b := r.runApart(t, client, server)
			wantError(t, "client", a.err, "verification failed")
			wantError(t, "server", b.err, "verification failed")
			if len(a.results)+len(b.results) > 0 {
				t.Error("a failed run has results")
			}
		})
	}
}

func TestVerifyJudgesReceives(t *testing.T) {
	dev := newRig(t).server
	const corrupt = -1
	for _, c := range []struct {
		connection Connection
		arrivals   []int
		want       string
	}{
		{RC, []int{0, 1, 2}, ""},
		{RC, []int{0, 2, 1}, "message 2 on QP 1: byte"},
		{RC, []int{0, 1, corrupt}, "message 3 on QP 1: byte 99 "},
		{UD, []int{2, 0}, ""},
		{UD, []int{0, 0}, "message 2"},
		{UD, []int{0, 2, 0}, "twice"},
		{UC, []int{corrupt}, "byte 99 "},
	} {
		o, err := Options{Test: Test{Verb: Send}, Connection: c.connection, Size: new(100), Verify: true}.resolve()
		if err != nil {
			t.Fatal(err)
		}
		s, r := &session{Options: o, dev: dev}, round{size: 100, count: 3}
		if s.plan, err = newPlan(o, handshake.Terms{Page: 4096, MTU: 4096}, true); err != nil {
			t.Fatal(err)
		}
		if err := s.acquire(); err != nil {
			t.Fatal(err)
		}
		for slot, message := range c.arrivals {
			buffer := s.message(s.sink, 0, slot, r.size)
			if r.seed(true, 0, message).Fill(buffer); message == corrupt {
				r.seed(true, 0, slot).Fill(buffer)
				buffer[99]++
			}
			s.receiver.spent = append(s.receiver.spent, arrival{slot: slot, qpn: s.qps[0].Number()})
		}
		if _, err := s.check(r); c.want != "" {
			wantError(t, string(c.connection), err, c.want)
		} else if err != nil {
			t.Errorf("%s %v: %v", c.connection, c.arrivals, err)
		}
		s.release()
	}
}

func TestLossyLink(t *testing.T) {
	bridge := testenv.StartBridge(t, 2, testenv.Options{})
	a, b := bridge.Hosts[0], bridge.Hosts[1]
	xrocetest.Attach(t, a, agent.Config{})
	serverAgent := xrocetest.Attach(t, b, agent.Config{})
	r := rig{&testenv.Pair{A: a, B: b}, xrocetest.Open(t, a), xrocetest.Open(t, b), serverAgent}
	setLoss := func(fraction float64) {
		if err := bridge.SetLoss(fraction); err != nil {
			t.Fatal(err)
		}
	}

	setLoss(0.1)
	for _, o := range []Options{
		{Test: Test{Verb: Send}, Connection: UD, Size: new(64)},
		{Test: Test{Verb: Send}, Connection: UD, Size: new(64), Verify: true, Iterations: roundMessages + 400},
		{Test: Test{Verb: Send}, Connection: UC, Size: new(5000), Verify: true, Bidirectional: true},
		{Test: Test{Verb: Write}, Connection: UC, Size: new(5000), Verify: true},
	} {
		before, err := bridge.Lost()
		if err != nil {
			t.Fatal(err)
		}
		o.Iterations = max(o.Iterations, 400)
		lost := r.run(t, o)[0].Lost
		after, err := bridge.Lost()
		if err != nil {
			t.Fatal(err)
		}
		// A message has at most two packets.
		if dropped := after - before; lost == nil || *lost == 0 || *lost < dropped/2 || *lost >= uint64(o.Iterations) {
			t.Errorf("%s %s: the bridge dropped %d packets, and the report has %v lost", o.Connection, o.Test, dropped, lost)
		}
	}

	setLoss(1)
	for want, o := range map[string]Options{
		"all 10 messages were lost": {Test: Test{Verb: Send}, Connection: UD},
		"or its answer was lost":    {Test: Test{Send, true}, Connection: UD},
		"retries exceeded":          {Test: Test{Verb: Write}, Timeout: new(10)},
	} {
		o.Iterations = 10
		client, server := r.runApart(t, o, o)
		wantError(t, "client", client.err, want)
		wantError(t, "server", server.err, want)
	}
}

func TestEndsThatCannotStart(t *testing.T) {
	pair := testenv.StartPair(t, testenv.Options{MTU: 1500})
	xrocetest.Attach(t, pair.A, agent.Config{})
	dev, test := xrocetest.Open(t, pair.A), Test{Verb: Send}
	for want, o := range map[string]Options{
		"does not fit the link MTU": {Test: test, MTU: 4096},
		"give -s at most 1024":      {Test: test, Connection: UD, Size: new(1025)},
		"has no GID 9":              {Test: test, GIDIndex: new(9)},
		"refused: start":            {Test: test, Server: pair.B.IPv4.String()},
		"refused: start `":          {Test: test, Server: pair.A.IPv4.String(), CM: true},
		"cannot reach the server":   {Test: test, Server: "198.51.100.1"},
	} {
		wantError(t, "the only end", runOn(t.Context(), pair.A, dev, o).err, want)
	}
}
