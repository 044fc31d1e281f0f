package testenv

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"sync/atomic"
	"testing"

	"github.com/vishvananda/netlink"
)

const bridgeInterface = "br0"

// A Bridge is several hosts joined by a Linux bridge. Its ports have no XDP
// program, so each host is placed as a container usually is.
type Bridge struct {
	network
	// Switch holds the bridge, br0, and its ports. It has no addresses. Frames
	// sent through AF_XDP can be captured here, and not on their own host.
	Switch *Namespace

	index int
	taps  atomic.Int32
}

// NewBridge builds a Bridge that carries traffic on return. The caller closes it.
func NewBridge(hosts int, opts Options) (*Bridge, error) {
	if err := checkHosts(hosts); err != nil {
		return nil, err
	}
	b := new(Bridge)
	if err := b.build(hosts, opts, b.wire); err != nil {
		return nil, err
	}
	for _, host := range b.Hosts {
		if err := b.Switch.awaitLink(host.Port, false); err != nil {
			return nil, errors.Join(err, b.Close())
		}
	}
	return b, nil
}

// StartBridge builds a Bridge that lasts as long as a test, or fails the test.
func StartBridge(tb testing.TB, hosts int, opts Options) *Bridge {
	tb.Helper()
	b, err := NewBridge(hosts, opts)
	return closeAfter(tb, b, err)
}

func (b *Bridge) wire() (err error) {
	if b.Switch, err = b.addNamespace(b.prepareSwitch); err != nil {
		return err
	}
	for i, host := range b.Hosts {
		host.Port = portName(i)
		if err := host.connect(b.Switch, host.Port, b.opts); err != nil {
			return err
		}
		if err := b.Switch.Do(func() error { return b.addPort(host.Port) }); err != nil {
			return err
		}
	}
	return nil
}

func portName(host int) string { return fmt.Sprintf("port%d", host+1) }

// disableIPv6 keeps the interfaces to come from sending anything of their own.
func disableIPv6() error { return setSysctls("1", "ipv6/conf/default/disable_ipv6") }

// prepareSwitch makes a bridge that floods multicast, adds no traffic of its
// own, and passes frames on without judging their IP headers.
func (b *Bridge) prepareSwitch() error {
	if err := disableIPv6(); err != nil {
		return err
	}
	err := setSysctls("0", "bridge/bridge-nf-call-iptables", "bridge/bridge-nf-call-ip6tables")
	if err != nil && !errors.Is(err, fs.ErrNotExist) { // They come with br_netfilter.
		return err
	}
	bridge := &netlink.Bridge{LinkAttrs: netlink.NewLinkAttrs(), MulticastSnooping: new(false)}
	bridge.Name = bridgeInterface
	if err := netlink.LinkAdd(bridge); err != nil {
		return fmt.Errorf("create a bridge: %w", err)
	}
	b.index = bridge.Index
	_, err = raise(bridgeInterface)
	return err
}

func (b *Bridge) addPort(name string) error {
	link, err := raise(name)
	if err != nil {
		return err
	}
	if err := netlink.LinkSetMasterByIndex(link, b.index); err != nil {
		return fmt.Errorf("add %s to the bridge: %w", name, err)
	}
	return nil
}

// A Tap is a port of a Bridge for a virtual machine.
type Tap struct {
	// Interface names the tap device on the Switch.
	Interface string
	// IPv4 and IPv6 are set aside for the machine, and follow those of the hosts.
	IPv4, IPv6 netip.Prefix
}

// AddTap gives the bridge a further port, which is a tap device.
func (b *Bridge) AddTap() (Tap, error) {
	station := len(b.Hosts) + int(b.taps.Add(1))
	if station > MaxHosts {
		return Tap{}, fmt.Errorf("a bridge takes at most %d hosts and taps", MaxHosts)
	}
	tap := Tap{Interface: fmt.Sprintf("tap%d", station)}
	tap.IPv4, tap.IPv6 = prefixes(station)
	return tap, b.Switch.Do(func() error {
		device := &netlink.Tuntap{LinkAttrs: netlink.NewLinkAttrs(), Mode: netlink.TUNTAP_MODE_TAP}
		device.Name = tap.Interface
		if err := netlink.LinkAdd(device); err != nil {
			return fmt.Errorf("create a tap: %w", err)
		}
		if err := netlink.LinkSetMTU(device, b.opts.MTU); err != nil {
			return fmt.Errorf("set the tap's MTU to %d: %w", b.opts.MTU, err)
		}
		return b.addPort(tap.Interface)
	})
}
