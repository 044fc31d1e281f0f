package simnet

import (
	"net/netip"
	"slices"

	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/testenv/fabric"
)

// Host is one interface with the XDP program on it.
type Host struct {
	MAC wire.MAC
	// SecondIPv4 is in another subnet, for an alternate path.
	IPv4, SecondIPv4, IPv6 netip.Addr
	// PKeys is the P_Key table of the processes started from now on.
	PKeys []wire.PKey
	// Foreign makes the other hosts take it for another make of device.
	Foreign bool

	*program
	net       *Network
	port      fabric.PortID
	ownPort   bool
	sockets   bool
	processes []*Process
	groups    map[netip.Addr][]wire.QPN
	reply     [link.MaxFrame]byte
}

// program is an instance of the XDP program, which several hosts may share.
type program struct {
	device   device
	frozenAt mono.Time
	lastSlot maps.Slot
}

// AddHost adds a host.
func (n *Network) AddHost() *Host {
	n.tb.Helper()
	return n.AddHosts(1)[0]
}

// AddHosts adds up to 341 hosts for the price of one. Each has its own port,
// addresses and processes, but they share one XDP program, and with it counters,
// multicast groups, pauses and SetReplies.
func (n *Network) AddHosts(count int) []*Host {
	n.tb.Helper()
	device, err := newDevice(n.InKernel)
	n.check(err)
	n.tb.Cleanup(func() { n.check(device.Close()) })
	shared, groups := &program{device: device}, map[netip.Addr][]wire.QPN{}
	for range count {
		id := len(n.hosts) + 1
		high, low := byte(id>>8), byte(id)
		h := &Host{
			MAC:        wire.MAC{2, 0, 0, 0, high, low},
			IPv4:       netip.AddrFrom4([4]byte{192, 0, 2 + high, low}),
			SecondIPv4: netip.AddrFrom4([4]byte{198, 51, 100 + high, low}),
			IPv6:       netip.AddrFrom16([16]byte{0x20, 0x01, 0x0d, 0xb8, 14: high, 15: low}),
			PKeys:      []wire.PKey{wire.DefaultPKey},
			program:    shared, net: n, port: n.fabric.AddPort(), groups: groups, sockets: n.Sockets,
		}
		for _, addr := range h.addresses() {
			n.check(device.AddAddress(addr, 0))
		}
		n.fabric.Learn(h.MAC, h.port)
		n.hosts, n.macs[h.MAC] = append(n.hosts, h), true
	}
	n.configurePorts()
	return slices.Clone(n.hosts[len(n.hosts)-count:])
}

func (n *Network) check(err error) {
	if err != nil {
		n.tb.Helper()
		n.tb.Fatal(err)
	}
}

func (h *Host) addresses() []netip.Addr { return []netip.Addr{h.IPv4, h.SecondIPv4, h.IPv6} }

// Counters returns what xroce stats would print.
func (h *Host) Counters() map[string]uint64 {
	counters, err := h.device.Counters()
	h.net.check(err)
	return counters
}

// SetReplies says whether XDP may answer by XDP_TX, as it does at first.
func (h *Host) SetReplies(work bool) { h.net.check(h.device.SetReplies(work)) }

// Verdict is what XDP does with a frame.
type Verdict = link.Verdict

// The verdicts.
const (
	Drop  = link.Drop
	Pass  = link.Pass
	Reply = link.Reply
)

// Inject runs the XDP program on a frame, now, and returns its verdict and the
// frame as the program left it. That frame does not enter the network, and the
// host's processes run only when the network next does.
func (h *Host) Inject(frame []byte) (Verdict, []byte) {
	verdict, out := h.run(frame)
	return verdict, slices.Clone(out)
}

func (h *Host) run(frame []byte) (Verdict, []byte) {
	h.freezeClock()
	verdict, n, err := h.device.Receive(frame, h.reply[:])
	h.net.check(err)
	h.wakeProcesses()
	return verdict, h.reply[:n]
}

func (h *Host) freezeClock() {
	if h.frozenAt != h.net.now {
		h.frozenAt = h.net.now
		h.net.check(h.device.FreezeClock(h.frozenAt))
	}
}

func (h *Host) wakeProcesses() {
	for _, p := range h.processes {
		if !p.closed && !p.state.Inbox.Empty() {
			p.wakeAt(h.net.now.Add(p.Latency))
		}
	}
}

func (h *Host) receive(frame []byte) {
	if h.sockets {
		h.steer(frame)
	} else if verdict, reply := h.run(frame); verdict == Reply {
		h.net.carry(h, reply)
	}
}

// wireLink is a process's way onto the network.
type wireLink struct {
	host  *Host
	frame [link.MaxFrame]byte
	busy  bool
}

func (l *wireLink) Room() int     { return 256 }
func (l *wireLink) Frame() []byte { return l.frame[:] }
func (l *wireLink) Queue(n int)   { l.host.net.carry(l.host, l.frame[:n]) }
func (l *wireLink) Flush() bool   { return true }
func (l *wireLink) Drained() bool { return !l.busy }
func (l *wireLink) Close() error  { return nil }

// localLink is the real link to the host's own addresses, with nobody listening
// for the inbox's wake-ups.
type localLink struct {
	link.Link
	host *Host
}

func (l localLink) Queue(n int) {
	l.host.freezeClock()
	l.Link.Queue(n)
}

func (l localLink) Flush() bool {
	l.host.freezeClock()
	defer l.host.wakeProcesses()
	return l.Link.Flush()
}
