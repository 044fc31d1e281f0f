package cm_test

import (
	"net"
	"net/netip"
	"syscall"
	"testing"

	"golang.org/x/net/nettest"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

func openIWARPSide(t *testing.T, host *testenv.Host) *side {
	n := rig.OpenIWARP(t, host, cm.IWARPOptions{})
	return &side{Host: n.CM, net: host, pd: n.PD, cq: must(n.NewCQ(256))(t)}
}

func startIWARPSides(t *testing.T) (a, b *side) {
	pair := testenv.StartPair(t, testenv.Options{MTU: 1500})
	return openIWARPSide(t, pair.A), openIWARPSide(t, pair.B)
}

func TestStreamsOnIWARP(t *testing.T) {
	a, b := startIWARPSides(t)
	nettest.TestConn(t, func() (net.Conn, net.Conn, func(), error) {
		client, server := streamPair(t, a, b)
		return client, server, func() { _, _ = client.Close(), server.Close() }, nil
	})
	t.Run("echo", func(t *testing.T) {
		client, server := streamPair(t, a, b)
		echoThrough(t, client, server, 16<<20)
	})
	t.Run("a greeting that is too short", func(t *testing.T) {
		l := must(b.ListenStream(b.at(0).String()))(t)
		defer l.Close()
		_, err := a.Dial(patiently(t), l.Addr().String(), a.newQP(t, verbs.RC), cm.Options{PrivateData: []byte("xrs\x01")})
		wantError(t, err, syscall.ECONNREFUSED)
	})
}

// TCP has taken the data, so its completions alone would say that all is well.
func TestIWARPStreamCloseReportsLostData(t *testing.T) {
	a, b := startIWARPSides(t)
	client, server := streamPair(t, a, b)
	xrocetest.Run(t, b.net.Namespace, "nft", "add table inet t; add chain inet t in { type filter hook input priority 0; }; add rule inet t in meta l4proto tcp reject with tcp reset")
	must(client.Write([]byte("lost")))(t)
	wantError(t, client.Close(), syscall.ECONNRESET)
	xrocetest.Run(t, b.net.Namespace, "nft", "flush ruleset")
	_ = server.Close() // it has been reset too
}

func TestIWARPAddresses(t *testing.T) {
	a, b := startIWARPSides(t)
	xrocetest.IP(t, a.net.Namespace, "address add fe80::a/64 dev "+a.net.Interface+" nodad")
	xrocetest.IP(t, b.net.Namespace, "address add fe80::b/64 dev "+b.net.Interface+" nodad")
	l := must(b.Listen(":0"))(t)
	for from, addrs := range map[*side][]netip.Addr{
		a: {b.net.IPv4, b.net.IPv6, netip.MustParseAddr("fe80::b%" + a.net.Interface)},
		b: {netip.MustParseAddr("127.0.0.1"), netip.IPv6Loopback(), b.net.IPv4},
	} {
		for _, addr := range addrs {
			active, passive := connect(t, from, b, l, netip.AddrPortFrom(addr, l.Addr().Port()).String(), cm.Options{}, cm.Options{})
			if active.LocalAddr() != passive.RemoteAddr() || active.RemoteAddr() != passive.LocalAddr() {
				t.Errorf("%s to %s is %s to %s at the listener", active.LocalAddr(), active.RemoteAddr(), passive.RemoteAddr(), passive.LocalAddr())
			}
			exchange(t, from, b, active.QP())
			check(t, active.Close())
			<-passive.Done()
			wantError(t, passive.Err(), cm.ErrDisconnected)
		}
	}
	_, err := a.Listen("198.51.100.1:0")
	wantError(t, err, syscall.EADDRNOTAVAIL)
	_, err = a.DialStream(patiently(t), "198.51.100.1:1")
	wantError(t, err, syscall.EHOSTUNREACH)
}
