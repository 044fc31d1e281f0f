// Package host makes iWARP devices of the network interfaces, and lets xroce status
// find them. All of it works in the calling thread's network namespace.
package host

import (
	"errors"
	"fmt"
	"math/bits"
	"net"
	"net/netip"
	"strings"
	"sync"

	"github.com/vishvananda/netlink"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/hostnet"
	"github.com/xroce/xroce/internal/iwarp"
	"github.com/xroce/xroce/internal/provider"
	"github.com/xroce/xroce/internal/rdma"
)

// Prefix comes before an interface's name in that of its device.
const Prefix = "xiwarp_"

// defaultPKey fills the P_Key table, for programs that set an index whatever the transport.
const defaultPKey = 0xffff

// Devices returns the interfaces that are up and have an address, the best first.
func Devices() ([]string, error) { return hostnet.Addressed() }

// FindInterface takes the name of an interface or of its device, or "" for the first.
func FindInterface(name string) (*net.Interface, error) {
	if name != "" {
		return client.FindInterface(strings.TrimPrefix(name, Prefix))
	}
	names, err := Devices()
	if err != nil {
		return nil, err
	}
	if len(names) == 0 {
		return nil, rdma.Errorf(unix.ENODEV, "no interface of this network namespace is up and has an address; `ip link set lo up` makes one")
	}
	return client.FindInterface(names[0])
}

// Owner returns the interface that has an address.
func Owner(addr netip.Addr) (*net.Interface, error) {
	all, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return nil, fmt.Errorf("list network addresses: %w", err)
	}
	for _, a := range all {
		if a.IP.Equal(addr.AsSlice()) || addr.IsLoopback() && a.IP.IsLoopback() {
			return net.InterfaceByIndex(a.LinkIndex)
		}
	}
	return nil, rdma.Errorf(unix.EADDRNOTAVAIL, "%s is not an address of this host; see `ip address`", addr)
}

// Port describes an interface as it is now.
func Port(index int) (rdma.Port, error) {
	state, err := hostnet.ReadStateForSockets(index)
	return portOf(&state), err
}

// PathMTU returns the largest that fits a link's MTU. It has no effect, but programs ask.
func PathMTU(linkMTU int) rdma.MTU {
	return min(max(rdma.MTU(1)<<bits.Len(uint(linkMTU))/2, rdma.MinMTU), rdma.MaxMTU)
}

func portOf(state *hostnet.State) rdma.Port {
	p := &state.Port
	return rdma.Port{
		Index: p.Index, MAC: p.MAC[:], Up: p.Up, MTU: PathMTU(p.LinkMTU), LinkMTU: p.LinkMTU,
		Addresses: p.Addresses, PKeys: []rdma.PKey{defaultPKey}, IWARP: true,
	}
}

// device is an iwarp.Device that follows its interface, and answers questions.
type device struct {
	*iwarp.Device
	index     int
	network   *hostnet.Network
	listener  *net.UnixListener
	answering sync.WaitGroup
}

// Open takes a name as FindInterface does.
func Open(name string) (provider.Device, error) {
	iface, err := FindInterface(name)
	if err != nil {
		return nil, err
	}
	port, err := Port(iface.Index)
	if err != nil {
		return nil, err
	}
	d := &device{index: iface.Index}
	if d.Device, err = iwarp.New(iface.Name, port); err != nil {
		return nil, err
	}
	return d, nil
}

func (d *device) Start(raise func(rdma.EventType)) (err error) {
	if err := d.Device.Start(raise); err != nil {
		return err
	}
	if d.network, err = hostnet.OpenForSockets(d.index, (*observer)(d), zap.NewNop()); err == nil {
		err = d.listen()
	}
	if err != nil {
		d.Engine().Lock()
		return errors.Join(err, d.Engine().Close())
	}
	return nil
}

func (d *device) Close() (err error) {
	if d.listener != nil {
		err = d.listener.Close()
		d.answering.Wait()
	}
	if d.network != nil {
		d.network.Close()
	}
	return errors.Join(err, d.Device.Close())
}

// observer is the device as a hostnet.Observer.
type observer device

func (o *observer) StateChanged(state hostnet.State) { o.SetPort(portOf(&state)) }
func (o *observer) LinkChanged()                     {}
func (o *observer) Lost(error)                       { o.Remove() }
