package conform

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"github.com/xroce/xroce/cmd/xroce/perf/handshake"
	"github.com/xroce/xroce/cmd/xroce/rawport"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/verbs"
)

const (
	// restartLimit is how long a server may take to listen again.
	restartLimit = 8 * time.Second
	retryPause   = 50 * time.Millisecond
)

// PerftestServers are the servers that hold a QP still, by the only right that each grants.
var PerftestServers = map[verbs.Access]string{verbs.RemoteWrite: "ib_write_bw", verbs.RemoteRead: "ib_read_bw", verbs.RemoteAtomic: "ib_atomic_bw"}

// Perftest reaches a device through a stock perftest server.
type Perftest struct {
	Route rawport.Route
	Port  uint16
	QPN   wire.QPN
	MTU   wire.MTU
	// Access is a key of PerftestServers.
	Access verbs.Access

	used bool
}

func (p *Perftest) lacks(want *needs) string {
	server := PerftestServers[p.Access]
	switch other := PerftestServers[want.access]; {
	case want.request != wire.Undefined:
		return "a perftest server posts no requests; try --cm"
	case want.access&^p.Access != 0 && other != "":
		return fmt.Sprintf("%s does not allow that operation; try %s, with --peer-access", server, other)
	case want.access&^p.Access != 0:
		return "no perftest server allows both WRITEs and READs"
	case want.denied&p.Access != 0:
		return server + " grants that right"
	case want.receives != anyReceives && want.receives != noReceives:
		return server + " posts no receives"
	case want.end:
		return "perftest does not say where its buffer ends"
	case want.memory && bufferPackets*int(p.MTU) > os.Getpagesize():
		return "perftest promises only a page of memory; give a smaller --mtu"
	}
	return ""
}

func (p *Perftest) shares(*needs) bool { return true }

func (p *Perftest) connect(ctx context.Context, _ *needs) (*connection, error) {
	stream, err := p.dial(ctx)
	if err != nil {
		return nil, err
	}
	p.used = true
	peer, err := handshake.Greet(ctx, stream, handshake.Text, true)
	if err != nil {
		return nil, err
	}
	c, err := p.exchange(ctx, peer)
	if err != nil {
		return nil, errors.Join(err, peer.Close())
	}
	c.close = func() { _ = peer.Close() } // nothing is unsent
	return c, nil
}

func (p *Perftest) dial(ctx context.Context) (net.Conn, error) {
	r, server := &p.Route, PerftestServers[p.Access]
	dialer := net.Dialer{Timeout: restartLimit, LocalAddr: net.TCPAddrFromAddrPort(netip.AddrPortFrom(r.Zoned(r.Local), 0))}
	address := netip.AddrPortFrom(r.Zoned(r.Peer), p.Port).String()
	for start := time.Now(); ; time.Sleep(retryPause) {
		conn, err := dialer.DialContext(ctx, "tcp", address)
		switch {
		case err == nil: // A reset leaves no TIME_WAIT, which would keep the next server from its port.
			return conn, conn.(*net.TCPConn).SetLinger(0)
		case !errors.Is(err, syscall.ECONNREFUSED):
			return nil, fmt.Errorf("cannot reach the server (%w); check its address and the route to it", err)
		case time.Since(start) < restartLimit:
		case p.used:
			return nil, spentError(fmt.Sprintf("an earlier case has ended the server; run it as `while :; do %s; done`", server))
		default:
			return nil, fmt.Errorf("connection to %s refused; start `while :; do %s; done` there first", address, server)
		}
	}
}

// exchange goes as far as the start of a bandwidth test, whose server then just waits.
func (p *Perftest) exchange(ctx context.Context, peer *handshake.Peer) (*connection, error) {
	if peer.Xroce() {
		return nil, fmt.Errorf("the server is xroce perf; run `xroce run -- %s` in its place", PerftestServers[p.Access])
	}
	terms, err := peer.Negotiate(ctx, p.MTU)
	if err != nil {
		return nil, err
	}
	mine := handshake.Key{MaxReads: verbs.MaxReads, QPN: p.QPN, PSN: wrapPSN, GID: p.Route.Local}
	keys, err := peer.Keys(ctx, mine)
	if err != nil {
		return nil, err
	}
	theirs := keys[0]
	if theirs.GID != p.Route.Peer {
		return nil, fmt.Errorf("the server's QP has the address %s, and not %s; give the server the GID index of that with -x", theirs.GID, p.Route.Peer)
	}
	if _, err := peer.Keys(ctx, mine, mine); err != nil {
		return nil, err
	}
	return &connection{
		qpn: p.QPN, peerQPN: theirs.QPN, psn: mine.PSN, peerPSN: theirs.PSN, mtu: terms.MTU,
		access: p.Access, buffer: verbs.Region{Addr: theirs.Addr, Key: theirs.RKey, Len: uint64(os.Getpagesize())},
	}, nil
}
