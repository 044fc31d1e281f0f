package loader

import (
	"errors"
	"fmt"
	"strings"

	"github.com/safchain/ethtool"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	// singleBufferMTU is about what fits a 4 KiB page beside XDP's headroom.
	singleBufferMTU = 3498
	// mediumMTU allows a path MTU of 2048, and fits most drivers' single buffer.
	mediumMTU   = 3000
	standardMTU = 1500
)

// demands are what a driver asks before it runs XDP, beyond what its XDP features say.
type demands struct {
	// halfQueues: XDP_TX takes a further transmit queue for each one in use.
	halfQueues bool
	noLRO      bool
	// maxMTU is set if its buffers are smaller than a page.
	maxMTU int
}

// driverDemands lists, as of Linux 6.12, the drivers whose refusal names no
// remedy. It only explains: a driver is asked whatever it says.
var driverDemands = map[string]demands{
	"ena":       {halfQueues: true},
	"gve":       {halfQueues: true, noLRO: true, maxMTU: 2032},
	"hv_netvsc": {noLRO: true},
}

// A nic is all that decides whether an interface's driver accepts native XDP.
// While it stays equal, so does the driver's answer.
type nic struct {
	name, driver string
	mtu          int
	// known is false if the kernel does not tell a driver's XDP features.
	known        bool
	basic, frags bool
	// deafPeer says that this is a veth whose peer would drop its XDP_TX frames.
	deafPeer bool
	// These two are read only for a driver that minds them.
	lro      bool
	channels ethtool.Channels
}

// A nicReader stays bound to the network namespace in which it was opened.
type nicReader struct {
	tool   *ethtool.Ethtool
	driver string
}

func openNICReader(h *hook) (*nicReader, error) {
	link, err := h.link()
	if err != nil {
		return nil, err
	}
	tool, err := ethtool.NewEthtool()
	if err != nil {
		return nil, fmt.Errorf("open a socket for ethtool: %w", err)
	}
	driver, _ := tool.DriverName(link.Attrs().Name) // One with no name has no demands.
	return &nicReader{tool, driver}, nil
}

func (r *nicReader) close() { r.tool.Close() }

// read leaves out what the driver does not tell, which then explains nothing.
func (r *nicReader) read(link netlink.Link, d *netdev) (nic, error) {
	features, err := d.features(link.Attrs().Index)
	n := nic{
		name: link.Attrs().Name, driver: r.driver, mtu: link.Attrs().MTU,
		known: d.family != 0, basic: features&featureBasic != 0, frags: features&featureFrags != 0,
		deafPeer: link.Type() == "veth" && features&featureNDOXmit == 0,
	}
	if n.demands().halfQueues {
		n.channels, _ = r.tool.GetChannels(n.name)
	}
	if n.demands().noLRO {
		offloads, _ := r.tool.Features(n.name)
		n.lro = offloads["rx-lro"]
	}
	return n, err
}

func (n nic) demands() demands { return driverDemands[n.driver] }

// hasXDP allows for ena, which shows no XDP features while it lacks the queues.
func (n nic) hasXDP() bool { return n.basic || n.driver == "ena" && n.lacksQueues() }

// maxMTU returns the largest MTU of native mode, or 0 for any.
func (n nic) maxMTU() int {
	switch {
	case !n.hasXDP() || n.frags:
		return 0
	case n.demands().maxMTU != 0:
		return n.demands().maxMTU
	}
	return singleBufferMTU
}

// mustNotTry is true where a driver might accept, and let long frames bypass the program.
func (n nic) mustNotTry() bool { return n.basic && !n.frags && n.mtu > singleBufferMTU }

func (n nic) transmitQueues() (used, most uint32) {
	return n.channels.CombinedCount + n.channels.TxCount, max(n.channels.MaxCombined, n.channels.MaxTx)
}

func (n nic) lacksQueues() bool {
	used, most := n.transmitQueues()
	return 2*used > most || n.channels.RxCount != n.channels.TxCount
}

// obstacles returns what is known to stand in the way of native mode, as
// "causes; remedy", or nil.
func (n nic) obstacles() error {
	if !n.hasXDP() {
		return nil
	}
	var causes, commands []string
	add := func(cause, command string) {
		causes = append(causes, cause)
		commands = append(commands, "`"+command+"`")
	}
	if n.lacksQueues() {
		used, most := n.transmitQueues()
		if most < 2 {
			return errors.New("the driver needs a second queue for XDP; use a machine whose NIC has more queues")
		}
		counts := fmt.Sprintf("combined %d", most/2)
		if n.channels.MaxCombined == 0 {
			counts = fmt.Sprintf("rx %d tx %[1]d", most/2)
		}
		add(fmt.Sprintf("needs as many free queues for XDP as it receives and sends on (it sends on %d of %d)", used, most),
			"ethtool -L "+n.name+" "+counts)
	}
	if n.lro {
		add("refuses XDP while LRO is on", "ethtool -K "+n.name+" lro off")
	}
	if limit := n.maxMTU(); limit != 0 && n.mtu > limit {
		advised := mediumMTU
		if limit < mediumMTU {
			advised = standardMTU
		}
		add(fmt.Sprintf("has no multi-buffer XDP, which MTU %d needs", n.mtu), fmt.Sprintf("ip link set %s mtu %d", n.name, advised))
	}
	if len(causes) == 0 {
		return nil
	}
	return fmt.Errorf("the driver %s; for native mode, run %s", strings.Join(causes, ", and "), strings.Join(commands, " and "))
}

// explain returns the reason for the error with which the driver refused.
func (n nic) explain(err error) error {
	if known := n.obstacles(); known != nil {
		return known
	}
	switch {
	case !n.basic && errors.Is(err, unix.EOPNOTSUPP):
		return fmt.Errorf("the driver has no native XDP here (%w)", err)
	case !n.frags && n.mtu > standardMTU:
		return fmt.Errorf("the driver refused native mode (%w); see `dmesg` for its reason, which may be MTU %d", err, n.mtu)
	}
	return fmt.Errorf("the driver refused native mode (%w); see `dmesg` for its reason", err)
}
