// Package rig is the set-up that the transport's tests share: two devices, on a
// simulated or a real link, and connected QPs on either kind of memory.
package rig

import (
	"errors"
	"net/netip"
	"testing"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/testenv/simnet"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// Must returns the value of a set-up call that has no reason to fail.
func Must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// Node is an open device with a PD.
type Node struct {
	*verbs.Device
	PD         *verbs.PD
	IPv4, IPv6 netip.Addr
	// Sim is set on a simulated link, and Host on a real one.
	Sim  *simnet.Process
	Host *testenv.Host
	// CM is set for iWARP.
	CM *cm.Host

	counters func() map[string]uint64
}

// World is two nodes that many cases use in turn.
type World struct {
	A, B *Node
	// Net is nil on a real link.
	Net *simnet.Network

	omitted []string
}

// The entries of a simulated host's P_Key table, after the default at 0.
const (
	LimitedDefaultPKey = 1 + iota
	OtherPKey
	LimitedOtherPKey
)

// Simulated returns two hosts whose clock moves only while a case waits.
func Simulated(t *testing.T) *World { return simulated(simnet.New(t)) }

// SimulatedSockets is Simulated with nothing attached.
func SimulatedSockets(t *testing.T) *World {
	net := simnet.New(t)
	net.Sockets = true
	return simulated(net)
}

// InKernel is Simulated with the XDP program in the kernel, which needs root.
func InKernel(t *testing.T) *World {
	net := simnet.New(t)
	net.InKernel = true
	return simulated(net)
}

func simulated(net *simnet.Network) *World {
	w := &World{Net: net}
	for _, node := range []**Node{&w.A, &w.B} {
		host := w.Net.AddHost()
		host.PKeys = []wire.PKey{wire.DefaultPKey, 0x7fff, 0x8123, 0x0123}
		*node = StartSimulated(host)
	}
	return w
}

// StartSimulated starts a process on a simulated host.
func StartSimulated(host *simnet.Host) *Node {
	p := host.Start()
	return &Node{Device: p.Device, PD: Must(p.NewPD()), IPv4: host.IPv4, IPv6: host.IPv6, Sim: p, counters: host.Counters}
}

// Veth returns the ends of a veth pair, each in its xrocetest.Mode.
func Veth(t *testing.T) *World {
	pair := testenv.StartPair(t, testenv.Options{})
	return OnPair(t, pair, xrocetest.Mode(t, pair.A), xrocetest.Mode(t, pair.B))
}

// VethHooked is Veth for a test that needs the responder to be in the kernel.
func VethHooked(t *testing.T) *World {
	pair := testenv.StartPair(t, testenv.Options{})
	return OnPair(t, pair, xrocetest.HookMode(t, pair.A), xrocetest.HookMode(t, pair.B))
}

// VethIn is Veth for a test that is about one mode.
func VethIn(t *testing.T, mode loader.Mode) *World {
	return OnPair(t, testenv.StartPair(t, testenv.Options{}), mode, mode)
}

// OnPair attaches the ends of a pair in the given modes, and opens them.
func OnPair(t *testing.T, pair *testenv.Pair, modeA, modeB loader.Mode) *World {
	a, b := xrocetest.AttachPairIn(t, pair, modeA, modeB)
	return &World{A: Open(t, pair.A, a), B: Open(t, pair.B, b)}
}

// OneDevice returns two contexts of one host's device, in its xrocetest.Mode.
func OneDevice(t *testing.T) *World {
	host := testenv.StartPair(t, testenv.Options{}).A
	a := xrocetest.Attach(t, host, xrocetest.Config(t, host))
	return &World{A: Open(t, host, a), B: Open(t, host, a)}
}

// VethApart is Veth with each agent in a process of its own.
func VethApart(t *testing.T) *World {
	pair := testenv.StartPair(t, testenv.Options{})
	for _, host := range pair.Hosts {
		xrocetest.Run(t, host.Namespace, xrocetest.Binary(t), xrocetest.AttachCommand(host, xrocetest.Mode(t, host))...)
	}
	node := func(host *testenv.Host) *Node {
		return open(t, host, func() (counters map[string]uint64, err error) {
			err = host.Do(func() error {
				counters, err = client.Ask(host.Interface, protocol.GetCounters)
				return err
			})
			return counters, err
		})
	}
	return &World{A: node(pair.A), B: node(pair.B)}
}

// Attach attaches xroce to a real host and opens it.
func Attach(t *testing.T, host *testenv.Host, config agent.Config) *Node {
	return Open(t, host, xrocetest.Attach(t, host, config))
}

// Open opens the device that an agent serves.
func Open(t *testing.T, host *testenv.Host, a *agent.Agent) *Node { return open(t, host, a.Counters) }

// OpenHere opens an interface of the process's own namespace, which needs no root.
func OpenHere(t *testing.T, iface string, ipv4, ipv6 netip.Addr) *Node {
	d := Must(verbs.Open(iface, verbs.Options{}))
	t.Cleanup(func() {
		if err := d.Close(); err != nil {
			t.Error(err)
		}
	})
	return &Node{
		Device: d, PD: Must(d.NewPD()), IPv4: ipv4, IPv6: ipv6,
		counters: func() map[string]uint64 { return Must(client.Ask(iface, protocol.GetCounters)) },
	}
}

func open(t *testing.T, host *testenv.Host, counters func() (map[string]uint64, error)) *Node {
	d := xrocetest.Open(t, host)
	return &Node{
		Device: d, PD: Must(d.NewPD()), IPv4: host.IPv4, IPv6: host.IPv6, Host: host,
		counters: func() map[string]uint64 { return Must(counters()) },
	}
}

// Variant is what every feature must work on all values of.
type Variant struct{ Ordinary, IPv6 bool }

func (v Variant) String() string {
	name := "device"
	if v.Ordinary {
		name = "ordinary"
	}
	if v.IPv6 {
		return name + ",IPv6"
	}
	return name + ",IPv4"
}

// Each runs a case on both kinds of memory and both IP versions.
func (w *World) Each(t *testing.T, name string, run func(*Case)) {
	for _, v := range []Variant{{false, false}, {true, false}, {false, true}, {true, true}} {
		w.run(t, name+"/"+v.String(), v, run)
	}
}

// Once runs a case on device memory over IPv4.
func (w *World) Once(t *testing.T, name string, run func(*Case)) { w.run(t, name, Variant{}, run) }

func (w *World) run(t *testing.T, name string, v Variant, run func(*Case)) {
	if w.omits(name) {
		return
	}
	t.Run(name, func(t *testing.T) {
		c := &Case{T: t, World: w, Variant: v, Size: 64 << 10, Attr: verbs.Attr{
			Port: 1, Access: RemoteRights, QKey: QKey, MTU: 1024, SendPSN: FirstPSN, RecvPSN: FirstPSN,
			Timeout: 20, Retries: 7, RNRRetries: 7, MinRNRTimer: 8, MaxReads: verbs.MaxReads, MaxPeerReads: verbs.MaxReads,
		}}
		if w.Net != nil {
			c.Attr.Timeout = 12 // no simulated peer is ever late
			t.Cleanup(func() {
				w.Net.Tap = func(*simnet.Host, []byte) bool { return false }
				c.Settle()
				w.Net.Tap = nil
			})
		}
		c.ResetCounts()
		run(c)
	})
}

// Is reports a call that did not fail with the given kind of error.
func (c *Case) Is(what string, err, kind error) {
	c.Helper()
	if !errors.Is(err, kind) {
		c.Errorf("%s: got %v, want %q", what, err, kind)
	}
}
