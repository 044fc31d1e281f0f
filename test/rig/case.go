package rig

import (
	"io"
	"net/netip"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv/simnet"
	"github.com/xroce/xroce/verbs"
)

// What a Case's QPs and MRs have unless it says otherwise.
const (
	RemoteRights = verbs.RemoteWrite | verbs.RemoteRead | verbs.RemoteAtomic | verbs.RemoteFlushGlobal | verbs.RemoteFlushPersistent
	Rights       = RemoteRights&^verbs.RemoteFlushPersistent | verbs.LocalWrite | verbs.BindWindows

	QKey verbs.QKey = 0x11223344
	// FirstPSN puts the wrap inside nearly every test.
	FirstPSN = wire.MaxPSN - 1
)

// Case is one subtest. Whatever it makes is closed when it ends.
type Case struct {
	*testing.T
	*World
	Variant
	// Attr, and Size for the MR, apply to the Ends made from now on.
	Attr verbs.Attr
	Size int

	counts map[*Node]map[string]uint64
}

// Check ends the case on an error.
func (c *Case) Check(err error) {
	c.Helper()
	if err != nil {
		c.Fatal(err)
	}
}

// Keep closes an object when the case ends.
func Keep[T io.Closer](c *Case, object T) T {
	c.Cleanup(func() {
		if err := object.Close(); err != nil {
			c.Errorf("close a %T: %v", object, err)
		}
	})
	return object
}

// Addr returns a node's address of the case's IP version.
func (c *Case) Addr(n *Node) netip.Addr {
	if c.IPv6 {
		return n.IPv6
	}
	return n.IPv4
}

// Group returns a multicast group of the variant's IP version.
func (v Variant) Group() netip.Addr {
	if v.IPv6 {
		return netip.MustParseAddr("ff0e::1:2:3")
	}
	return netip.MustParseAddr("239.129.2.3")
}

// GRHFlags returns the flags of every UD receive.
func (v Variant) GRHFlags() verbs.CompletionFlags {
	if v.IPv6 {
		return verbs.HasGRH
	}
	return verbs.HasGRH | verbs.OverIPv4
}

// NewMR returns zeroed memory of the case's kind.
func (c *Case) NewMR(pd *verbs.PD, size int, access verbs.Access) *verbs.MR {
	if c.Ordinary {
		return Keep(c, Must(pd.Register(make([]byte, size), access)))
	}
	return Keep(c, Must(pd.Alloc(size, access)))
}

// Map returns a mapping of a file or, if fd is -1, of private memory.
func (c *Case) Map(fd, size int) []byte {
	flags := unix.MAP_SHARED
	if fd < 0 {
		flags = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS | unix.MAP_NORESERVE
	}
	mem := Must(unix.Mmap(fd, 0, size, unix.PROT_READ|unix.PROT_WRITE, flags))
	c.Cleanup(func() { c.Check(unix.Munmap(mem)) })
	return mem
}

// Holds requires that b is the seed's message.
func (c *Case) Holds(b []byte, seed pattern.Seed) {
	c.Helper()
	c.Check(seed.Check(b))
}

// Untouched requires that b is still zero.
func (c *Case) Untouched(b []byte) {
	c.Helper()
	if i := slices.IndexFunc(b, func(x byte) bool { return x != 0 }); i >= 0 {
		c.Fatalf("byte %d of %d has been written", i, len(b))
	}
}

// Await waits until a condition holds.
func (c *Case) Await(what string, holds func() bool) {
	c.Helper()
	if c.Net == nil {
		xrocetest.Eventually(c.T, what, holds)
	} else if !c.Net.RunUntil(10*time.Second, holds) {
		c.Fatalf("%s never came", what)
	}
}

// Settle runs a simulated link for many round trips, and less than a timeout. On iWARP it
// only gives TCP what has been posted, which completes a SEND or a WRITE.
func (c *Case) Settle() {
	if c.IWARP() {
		c.A.Progress()
		c.B.Progress()
		return
	}
	c.Net.Run(2 * time.Millisecond)
}

// Tap shows each packet on a simulated link to keep, which may drop it.
func (c *Case) Tap(keep func(from *Node, p *wire.Packet) bool) {
	c.Net.Tap = func(host *simnet.Host, frame []byte) bool {
		var p wire.Packet
		if err := p.Parse(frame); err != nil || !p.ICRCOK {
			c.Errorf("a frame has a wrong ICRC or does not parse (%v): % x", err, frame)
		}
		if host == c.A.Sim.Host {
			return keep(c.A, &p)
		}
		return keep(c.B, &p)
	}
}

// ResetCounts makes Counted start from zero.
func (c *Case) ResetCounts() {
	c.counts = map[*Node]map[string]uint64{}
	for _, n := range []*Node{c.A, c.B} {
		if n != nil {
			c.counts[n] = n.counters()
		}
	}
}

// Counted returns how much a counter of a node's interface has risen.
func (c *Case) Counted(n *Node, name string) int {
	c.Helper()
	now, ok := n.counters()[name]
	if !ok {
		c.Fatalf("there is no counter %s", name)
	}
	return int(now - c.counts[n][name])
}

// WantCount checks Counted.
func (c *Case) WantCount(n *Node, name string, want int) {
	c.Helper()
	if got := c.Counted(n, name); got != want {
		c.Errorf("%s rose by %d, want %d", name, got, want)
	}
}

// WantEvents takes all of a node's events, and checks them. On a real link their causes
// must have been seen to be over.
func (c *Case) WantEvents(n *Node, want ...verbs.Event) {
	c.Helper()
	if c.Net != nil {
		c.Settle()
	}
	var got []verbs.Event
	for event, ok := n.Events().Next(); ok; event, ok = n.Events().Next() {
		got = append(got, event)
	}
	if !slices.Equal(got, want) {
		c.Errorf("events %v, want %v", got, want)
	}
}
