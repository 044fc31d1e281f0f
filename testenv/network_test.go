package testenv_test

import (
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/xroce/xroce/testenv"
)

const (
	rocePort  = 4791
	otherPort = 4792
	patience  = 20 * time.Second
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func listen(t *testing.T, host *testenv.Host, addr netip.Addr, port uint16) (conn *net.UDPConn) {
	t.Helper()
	must(t, host.Do(func() (err error) {
		conn, err = net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, port)))
		return err
	}))
	t.Cleanup(func() { conn.Close() })
	must(t, conn.SetDeadline(time.Now().Add(patience)))
	return conn
}

func send(t *testing.T, from, to *net.UDPConn, text string) {
	t.Helper()
	_, err := from.WriteTo([]byte(text), to.LocalAddr())
	must(t, err)
}

func deliver(t *testing.T, from, to *net.UDPConn, text string) {
	t.Helper()
	send(t, from, to, text)
	got := make([]byte, len(text)+1)
	n, err := to.Read(got)
	must(t, err)
	if string(got[:n]) != text {
		t.Fatalf("received %q, want %q", got[:n], text)
	}
}

func checkReach(t *testing.T, from, to *testenv.Host) {
	t.Helper()
	text := strings.Repeat("x", 8000)
	deliver(t, listen(t, from, from.IPv4, 0), listen(t, to, to.IPv4, 0), text)
	deliver(t, listen(t, from, from.IPv6, 0), listen(t, to, to.IPv6, 0), text)
}

func TestPairCarriesTraffic(t *testing.T) {
	pair := testenv.StartPair(t, testenv.Options{})
	checkReach(t, pair.A, pair.B)
	checkReach(t, pair.B, pair.A)
	if _, err := net.InterfaceByName(pair.A.Interface); err == nil {
		t.Errorf("%s is visible outside its namespace", pair.A.Interface)
	}
}

func TestBridgeCarriesTraffic(t *testing.T) {
	hosts := testenv.StartBridge(t, 3, testenv.Options{}).Hosts
	for i, host := range hosts {
		checkReach(t, host, hosts[(i+1)%len(hosts)])
	}
}

func TestCommandSeesOptionsInSys(t *testing.T) {
	pair := testenv.StartPair(t, testenv.Options{MTU: 600, Queues: 2})
	for _, host := range pair.Hosts {
		script := `cd /sys/class/net; echo * $(cat $0/mtu $0/address; ls $0/queues)`
		got, err := host.Command(t.Context(), "sh", "-c", script, host.Interface).CombinedOutput()
		want := "lo xr0 600 " + host.MAC.String() + " rx-0 rx-1 tx-0 tx-1\n"
		if err != nil || string(got) != want {
			t.Errorf("got %q, %v; want %q", got, err, want)
		}
	}
}

func TestBadOptionsAreRefused(t *testing.T) {
	for _, c := range []struct {
		hosts int
		opts  testenv.Options
	}{
		{0, testenv.Options{}},
		{testenv.MaxHosts + 1, testenv.Options{}},
		{2, testenv.Options{MTU: testenv.MinMTU - 1}},
		{2, testenv.Options{MTU: testenv.MaxMTU + 1}},
		{2, testenv.Options{Queues: -1}},
	} {
		if _, err := testenv.NewBridge(c.hosts, c.opts); err == nil || !strings.Contains(err.Error(), "out of range") {
			t.Errorf("%+v: got %v, want a range error", c, err)
		}
	}
}

func TestLossDropsOnlyRoCE(t *testing.T) {
	bridge := testenv.StartBridge(t, 2, testenv.Options{})
	a, b := bridge.Hosts[0], bridge.Hosts[1]
	for i, ends := range [][2]netip.Addr{{a.IPv4, b.IPv4}, {a.IPv6, b.IPv6}} {
		from, roce, other := listen(t, a, ends[0], 0), listen(t, b, ends[1], rocePort), listen(t, b, ends[1], otherPort)
		must(t, bridge.SetLoss(1))
		deliver(t, from, other, "spared")
		send(t, from, roce, "lost")
		await(t, "the drop to be counted", func() bool {
			lost, err := bridge.Lost()
			must(t, err)
			return lost == uint64(i+1)
		})
		must(t, bridge.SetLoss(0))
		deliver(t, from, roce, "kept")
	}
}

func await(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}
