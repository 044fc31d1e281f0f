package testenv

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/safchain/ethtool"
	"github.com/vishvananda/netlink"

	"github.com/xroce/xroce/testenv/fabric"
	"github.com/xroce/xroce/testenv/internal/forward"
)

// SwitchConfig describes a Switch.
type SwitchConfig struct {
	// Ports has the settings of the port towards each host, in the hosts' order.
	Ports []fabric.Port
	// Seed starts the random numbers behind marks and faults.
	Seed uint64
}

// model returns the switch that the configuration describes.
func (c SwitchConfig) model() (*fabric.Switch, error) {
	if err := checkHosts(len(c.Ports)); err != nil {
		return nil, err
	}
	model := fabric.New(c.Seed)
	for i, port := range c.Ports {
		if err := model.Configure(0, model.AddPort(), port); err != nil {
			return nil, fmt.Errorf("the port of host %d: %w", i+1, err)
		}
	}
	hasRate := func(p fabric.Port) bool { return p.Rate > 0 }
	needsQueue := func(p fabric.Port) bool { return p.QueueLimit > 0 || p.ECN.Max > 0 || p.PFC.XOff > 0 }
	if slices.ContainsFunc(c.Ports, needsQueue) && !slices.ContainsFunc(c.Ports, hasRate) {
		return nil, errors.New("queue limits, ECN and PFC do nothing without a queue: give a port a rate")
	}
	return model, nil
}

// Accuracy says how closely a Switch has kept to its model's times.
type Accuracy = forward.Accuracy

// A Switch is several hosts joined by a switch in user space, whose ports have
// rates, queues, ECN, PFC, delay and faults. It carries any Ethernet traffic, and
// its hosts can run xroce in any mode. It is safe for concurrent use.
//
// It forwards on a goroutine of this process, so leave it a processor: with
// GOMAXPROCS goroutines spinning, frames are late by milliseconds.
type Switch struct {
	network
	// Inside holds the switch's ends of the links. Capture here.
	Inside *Namespace

	forwarder *forward.Forwarder
}

// NewSwitch builds a Switch that carries traffic on return. The caller closes it.
func NewSwitch(config SwitchConfig, opts Options) (*Switch, error) {
	s, err := wireSwitch(config, opts)
	if err != nil {
		return nil, err
	}
	err = s.Inside.Do(func() (err error) {
		s.forwarder, err = startForwarding(config)
		return err
	})
	if err != nil {
		return nil, errors.Join(err, s.network.Close())
	}
	return s, nil
}

// StartSwitch builds a Switch that lasts as long as a test, or fails the test.
func StartSwitch(tb testing.TB, config SwitchConfig, opts Options) *Switch {
	tb.Helper()
	s, err := NewSwitch(config, opts)
	return closeAfter(tb, s, err)
}

// wireSwitch builds all of a Switch but its forwarder.
func wireSwitch(config SwitchConfig, opts Options) (*Switch, error) {
	if _, err := config.model(); err != nil {
		return nil, err
	}
	s := new(Switch)
	if err := s.build(len(config.Ports), opts, s.wire); err != nil {
		return nil, err
	}
	return s, nil
}

func (s *Switch) wire() (err error) {
	if s.Inside, err = s.addNamespace(disableIPv6); err != nil {
		return err
	}
	for i, host := range s.Hosts {
		host.Port = portName(i)
		if err := host.connect(s.Inside, host.Port, s.opts); err != nil {
			return err
		}
		// Frames must reach the switch as a wire would carry them. Without checksum
		// offload there is no segmentation offload either.
		if err := host.Do(func() error { return setFeature(host.Interface, "tx-checksum-ip-generic", false) }); err != nil {
			return err
		}
		if err := s.Inside.Do(func() error { return prepareSwitchPort(host.Port) }); err != nil {
			return err
		}
	}
	return nil
}

// prepareSwitchPort turns GRO on, without which the host's XDP_TX would vanish,
// and leaves it no room to merge anything.
func prepareSwitchPort(name string) error {
	link, err := raise(name)
	if err != nil {
		return err
	}
	if err := errors.Join(netlink.LinkSetGROMaxSize(link, 1), netlink.LinkSetGROIPv4MaxSize(link, 1)); err != nil {
		return fmt.Errorf("limit GRO on %s: %w", name, err)
	}
	return setFeature(name, "rx-gro", true)
}

func setFeature(iface, feature string, on bool) error {
	tool, err := ethtool.NewEthtool()
	if err == nil {
		defer tool.Close()
		err = tool.Change(iface, map[string]bool{feature: on})
	}
	if err != nil {
		return fmt.Errorf("set %s on %s: %w", feature, iface, err)
	}
	return nil
}

// startForwarding runs in the switch's namespace.
func startForwarding(config SwitchConfig) (*forward.Forwarder, error) {
	model, err := config.model()
	if err != nil {
		return nil, err
	}
	var indices []int32
	var mtu int
	for i := range config.Ports {
		port, err := net.InterfaceByName(portName(i))
		if err != nil {
			return nil, fmt.Errorf("find %s: %w", portName(i), err)
		}
		indices, mtu = append(indices, int32(port.Index)), port.MTU
	}
	return forward.Start(model, indices, mtu)
}

// Close stops the switch, kills every process in the network and lets go of its
// namespaces.
func (s *Switch) Close() error { return errors.Join(s.forwarder.Close(), s.network.Close()) }

func (s *Switch) portOf(host *Host) fabric.PortID {
	i := slices.Index(s.Hosts, host)
	if i < 0 {
		panic("testenv: the host is not on this switch")
	}
	return fabric.PortID(i)
}

// SetPort changes the port towards a host.
func (s *Switch) SetPort(host *Host, port fabric.Port) (err error) {
	s.forwarder.Do(func(model *fabric.Switch, now time.Duration) { err = model.Configure(now, s.portOf(host), port) })
	return err
}

// PortStats returns the counts of the port towards a host.
func (s *Switch) PortStats(host *Host) (stats fabric.Stats) {
	s.forwarder.Do(func(model *fabric.Switch, now time.Duration) { stats = model.Stats(now, s.portOf(host)) })
	return stats
}

// SampleQueue starts to record the depth of the queue towards a host, or with 0 stops.
func (s *Switch) SampleQueue(host *Host, every time.Duration) {
	s.forwarder.Do(func(model *fabric.Switch, now time.Duration) { model.Sample(now, s.portOf(host), every) })
}

// QueueSamples hands over the depths, in bytes, recorded since it was last called.
func (s *Switch) QueueSamples(host *Host) (depths []int) {
	s.forwarder.Do(func(model *fabric.Switch, now time.Duration) { depths = model.Samples(now, s.portOf(host)) })
	return depths
}

// Accuracy returns how closely the switch has kept time so far.
func (s *Switch) Accuracy() Accuracy { return s.forwarder.Accuracy() }
