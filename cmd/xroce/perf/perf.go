// Package perf runs perftest's eight tests on an xroce device, against another
// xroce or against the stock tool.
package perf

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"

	"github.com/xroce/xroce/cmd/xroce/perf/handshake"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
	"github.com/xroce/xroce/verbs/congestion"
)

// session is one end of one test.
type session struct {
	Options
	dev  *verbs.Device
	peer *handshake.Peer
	out  printer

	terms handshake.Terms
	// local is the address that the QPs send from.
	local netip.Addr
	// extensions are what the peer offers, and once the QPs are connected what they use.
	extensions verbs.Extensions
	plan
	resources
	sender   sender
	receiver receiver
	watch    watch

	progress     progress
	firstOfRound int

	results []Result
}

// Run runs one end of a test, and returns the rows that it printed. It opens its
// socket on the calling goroutine, and so in that thread's network namespace.
func Run(ctx context.Context, dev *verbs.Device, options Options, out Output) ([]Result, error) {
	options, err := options.resolve()
	if err != nil {
		return nil, err
	}
	s := &session{Options: options, dev: dev, out: printer{Output: out, json: options.JSON, unit: mebibytes}}
	s.watch.onLook = s.noteProgress
	if s.Gbits {
		s.out.unit = gigabits
	}
	if s.CM && (s.MTU != 0 || s.GIDIndex != nil || s.IPv6 || s.MaxReads != 0 || s.ServiceLevel != 0) {
		s.out.note("-R: the connection manager chooses the path, so -m, -x, --ipv6, -S and -o have no effect")
		s.MTU, s.GIDIndex, s.IPv6 = 0, nil, false
	}
	// What this end can get wrong by itself fails before anyone waits for it.
	if s.Congestion != "" {
		algorithm, err := congestion.Named(s.Congestion)
		if err != nil {
			return nil, err
		}
		dev.SetCongestion(algorithm)
	}
	mtu, err := s.offeredMTU()
	if err != nil {
		return nil, err
	}
	if _, err := s.sizesFor(mtu); err != nil {
		return nil, err
	}
	if _, err := s.localAddress(netip.Addr{}); err != nil {
		return nil, err
	}

	how := s.rendezvous()
	defer how.close()
	met, err := how.meet(ctx)
	if err != nil {
		return nil, err
	}
	if s.peer, err = handshake.Greet(ctx, met.stream, met.format, s.client()); err != nil {
		return nil, err
	}
	defer s.peer.Close()
	defer s.release()
	if err = s.setUp(ctx, how, s.fitPath(ctx, mtu, met), met.local); err == nil {
		err = s.script(ctx)
	}
	if err != nil {
		// The peer finds a mismatch for itself, and words it from its own side.
		if _, mismatch := errors.AsType[handshake.MismatchError](err); !mismatch {
			s.peer.Fail(err)
		}
		return s.results, err
	}
	s.out.end(s.verifies)
	return s.results, nil
}

func (s *session) rendezvous() rendezvous {
	listening := func() { s.out.note("Waiting for a client on port %d", s.Port) }
	if s.CM {
		return &overCM{options: s.Options, device: s.dev.Name(), listening: listening}
	}
	return overTCP{options: s.Options, hasIPv6: slices.ContainsFunc(s.dev.Port().Addresses, netip.Addr.Is6), listening: listening}
}

func (s *session) offeredMTU() (wire.MTU, error) {
	port, name := s.dev.Port(), s.dev.Name()
	mtu := cmp.Or(s.MTU, port.MTU, wire.MinMTU)
	switch {
	case !port.Up:
		return 0, fmt.Errorf("%s is down: bring it up, and check its cable or the other end of its pair", name)
	case mtu > port.MTU:
		return 0, fmt.Errorf("path MTU %d does not fit the link MTU of %s, %d: give a smaller -m, or raise the link MTU to %d on both ends",
			mtu, name, port.LinkMTU, int(mtu)+wire.MaxOverhead)
	}
	return mtu, nil
}

// fitPath lowers an MTU that nobody has chosen to that of the stream's path, if the QPs
// take the same. Should that not be found, connecting them will say why.
func (s *session) fitPath(ctx context.Context, mtu wire.MTU, met meeting) wire.MTU {
	if s.MTU != 0 || !met.peer.IsValid() || !slices.Contains(s.dev.Port().Addresses, met.local) {
		return mtu
	}
	host, err := cm.Open(s.dev.Name())
	if err != nil {
		return mtu
	}
	defer host.Close()
	if fits, err := host.PathMTU(ctx, met.peer); err == nil {
		return min(mtu, fits)
	}
	return mtu
}

// localAddress returns the address that the flags ask for, or else the one that
// reaches the peer, or else the device's first.
func (s *session) localAddress(towardsPeer netip.Addr) (netip.Addr, error) {
	addresses, name := s.dev.Port().Addresses, s.dev.Name()
	if i := s.GIDIndex; i != nil {
		if *i >= len(addresses) || !addresses[*i].IsValid() {
			return netip.Addr{}, fmt.Errorf("%s has no GID %d: leave out -x, or give an index into %v", name, *i, addresses)
		}
		return addresses[*i], nil
	}
	family, suits := "IP", netip.Addr.IsValid
	switch {
	case s.IPv6 || s.Group.Is6():
		family, suits = "IPv6", netip.Addr.Is6
	case s.Group.Is4():
		family, suits = "IPv4", netip.Addr.Is4
	}
	if suits(towardsPeer) && slices.Contains(addresses, towardsPeer) {
		return towardsPeer, nil
	}
	if i := slices.IndexFunc(addresses, suits); i >= 0 {
		return addresses[i], nil
	}
	return netip.Addr{}, fmt.Errorf("%s has no %s address: add one with `ip address add`", name, family)
}

// setUp takes the ends from their greeting to connected QPs.
func (s *session) setUp(ctx context.Context, how rendezvous, mtu wire.MTU, towardsPeer netip.Addr) (err error) {
	if s.peer.Xroce() {
		if err := s.peer.Agree(ctx, s.shared()); err != nil {
			return err
		}
	}
	if s.terms, err = s.peer.Negotiate(ctx, mtu); err != nil {
		return err
	}
	if s.local, err = s.localAddress(towardsPeer); err != nil {
		return err
	}
	if s.plan, err = newPlan(s.Options, s.terms, s.peer.Xroce()); err != nil {
		return err
	}
	if s.Verify && !s.peer.Xroce() {
		s.out.note("--verify: %s", s.stockLimits())
	}
	if err := s.acquire(); err != nil {
		return err
	}
	if s.peer.Xroce() {
		offer, err := s.peer.Swap(ctx, uint64(s.qps[0].Endpoint().Extensions))
		if err != nil {
			return err
		}
		s.extensions = verbs.Extensions(offer)
	}
	if err := how.connectEarly(ctx, s); err != nil {
		return err
	}
	theirs, err := s.exchangeKeys(ctx, how)
	if err != nil {
		return err
	}
	info, err := s.qps[0].Query()
	if err != nil {
		return err
	}
	if s.extensions = info.Extensions; s.CM {
		s.terms.MTU = info.MTU
	}
	if err := s.sender.aim(s, theirs); err != nil {
		return err
	}
	s.receiver.init(s)
	s.out.heading(s.Test, s.facts(theirs[0]))
	return nil
}

func (s *session) facts(peer handshake.Key) [][2]string {
	kind, connection := "stock perftest", string(s.Connection)
	if s.peer.Xroce() {
		kind = "xroce"
	}
	if s.SRQ {
		connection += " with an SRQ"
	}
	if s.IWARP {
		connection += " over iWARP"
	}
	if s.CM {
		connection += ", through the CM"
	}
	if s.Bidirectional {
		connection += ", bidirectional"
	}
	return [][2]string{
		{"Device", s.dev.Name()},
		{"Memory", string(s.Memory)},
		{"Connection type", connection},
		{"Number of qps", strconv.Itoa(s.QPCount)},
		{"Mtu", fmt.Sprintf("%d[B]", s.terms.MTU)},
		{"Wire", map[bool]string{true: "standard", false: "with xroce's extensions"}[s.extensions == 0]},
		{"Local address", fmt.Sprintf("%s QPN %#06x", s.keys[0].GID, uint32(s.keys[0].QPN))},
		{"Remote address", fmt.Sprintf("%s QPN %#06x (%s)", peer.GID, uint32(peer.QPN), kind)},
	}
}
