package transport_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
	"github.com/xroce/xroce/verbs/congestion"
)

func routedWorld(t *testing.T, r *testenv.Routed, paths int) *rig.World {
	attach := func(host *testenv.Host) *rig.Node {
		config := xrocetest.Config(t, host)
		config.Paths = paths
		return rig.Attach(t, host, config)
	}
	return &rig.World{A: attach(r.A), B: attach(r.B)}
}

func forwardRule(t *testing.T, router *testenv.Namespace, rule string) {
	xrocetest.Run(t, router, "nft", "add table inet t; add chain inet t c { type filter hook forward priority 0; }; add rule inet t c "+rule)
}

func openCM(t *testing.T, host *testenv.Host) (h *cm.Host) {
	xrocetest.Do(t, host.Namespace, func() (err error) {
		h, err = cm.Open(host.Interface)
		return err
	})
	t.Cleanup(func() { _ = h.Close() })
	return h
}

// streamTo sends verified bytes, and returns the path MTU that the connection had.
func streamTo(t *testing.T, from, to *cm.Host, addr netip.Addr) verbs.MTU {
	ctx, cancel := context.WithTimeout(t.Context(), xrocetest.Patience)
	defer cancel()
	listener := rig.Must(to.ListenStream(netip.AddrPortFrom(addr, 0).String()))
	defer listener.Close()
	out := rig.Must(from.DialStream(ctx, listener.Addr().String()))
	in, message, sent := rig.Must(listener.Accept()), make([]byte, 100_000), make(chan error, 1)
	defer in.Close()
	pattern.Seed(3).Fill(message)
	go func() {
		_, err := out.Write(message)
		sent <- errors.Join(err, out.Close())
	}()
	got, err := io.ReadAll(in)
	if err := errors.Join(err, pattern.Seed(3).Check(got), in.Close(), <-sent); err != nil || len(got) != len(message) {
		t.Fatalf("%d bytes have reached %s: %v", len(got), addr, err)
	}
	return rig.Must(from.PathMTU(ctx, addr))
}

func TestTheCMFindsThePathMTU(t *testing.T) {
	narrow := func(t *testing.T, r *testenv.Routed, mtu int) {
		for _, router := range r.Routers {
			xrocetest.IP(t, router, fmt.Sprint("link set ", r.Routes[0], " mtu ", mtu))
		}
	}
	for _, c := range []struct {
		name    string
		prepare func(*testing.T, *testenv.Routed)
		want    verbs.MTU
	}{
		{"jumbo throughout", func(*testing.T, *testenv.Routed) {}, 4096},
		{"a hop of 1500", func(t *testing.T, r *testenv.Routed) { narrow(t, r, 1500) }, 1024},
		{"a hop of 3000", func(t *testing.T, r *testenv.Routed) { narrow(t, r, 3000) }, 2048},
		{"a hop that drops in silence", func(t *testing.T, r *testenv.Routed) { forwardRule(t, r.Routers[1], "meta length > 1500 drop") }, 1024},
		{"no echoes", func(t *testing.T, r *testenv.Routed) {
			forwardRule(t, r.Routers[1], "meta l4proto { icmp, icmpv6 } drop")
		}, 4096},
		{"no echoes, and a hop of 1500", func(t *testing.T, r *testenv.Routed) {
			narrow(t, r, 1500)
			forwardRule(t, r.Routers[1], "meta l4proto { icmp, icmpv6 } drop")
		}, 1024},
		{"the route's", func(t *testing.T, r *testenv.Routed) {
			xrocetest.IP(t, r.A.Namespace,
				"route replace 192.0.2.2 via 192.0.2.254 mtu 1500", "route replace 2001:db8::2 via 2001:db8::254 mtu 1500")
		}, 1024},
	} {
		t.Run(c.name, func(t *testing.T) {
			r := testenv.StartRouted(t, 1, testenv.Options{})
			c.prepare(t, r)
			for _, host := range r.Hosts {
				xrocetest.Attach(t, host, xrocetest.Config(t, host))
			}
			from, to := openCM(t, r.A), openCM(t, r.B)
			for _, addr := range []netip.Addr{r.B.IPv4, r.B.IPv6} {
				if got := streamTo(t, from, to, addr); got != c.want {
					t.Errorf("path MTU %d to %s, want %d", got, addr, c.want)
				}
			}
		})
	}
}

func TestSprayingAcrossLinuxECMP(t *testing.T) {
	r := testenv.StartRouted(t, 3, testenv.Options{})
	for _, router := range r.Routers {
		forwardRule(t, router, "oifname "+r.Routes[0]+" udp dport 4791 counter drop")
	}
	for _, route := range r.Routes[1:] {
		forwardRule(t, r.Routers[0], "oifname "+route+" udp dport 4791 counter")
	}
	routedWorld(t, r, verbs.MaxPaths).Each(t, "one route dead", func(c *rig.Case) {
		c.Size, c.Attr.Extensions = 1<<20, verbs.AllExtensions
		// A slow host's delay and so much loss would together bring the flow nearly to a halt.
		c.A.SetCongestion(congestion.Delay{MinWindow: 8}.Algorithm())
		a, b := c.Connect(verbs.RC)
		a.Do(write(a, b, 5, 0, c.Size))
		b.Synchronize()
		c.Holds(b.Bytes(0, c.Size), 5)
		clear(a.Bytes(0, c.Size))
		a.Do(verbs.SendWR{Op: verbs.Read, Local: a.MR.Slice(0, c.Size), Remote: b.MR.Region().At(0)})
		c.Holds(a.Bytes(0, c.Size), 5)
	})
	if rules := xrocetest.Run(t, r.Routers[0], "nft", "list ruleset"); strings.Contains(rules, "packets 0 ") {
		t.Errorf("a route has had no packet:\n%s", rules)
	}
}
