package testenv

import (
	"cmp"
	"errors"
	"fmt"
	"sync"
	"testing"
)

// Limits on a network.
const (
	MaxHosts  = 250
	MaxQueues = 256
	MinMTU    = 68
	MaxMTU    = 65535
)

// DefaultMTU leaves room for the largest RoCE packet.
const DefaultMTU = 9000

// Options describes every link of a network. The zero value is ready to use.
type Options struct {
	// MTU defaults to DefaultMTU.
	MTU int
	// Queues is the number of queues in each direction. It defaults to 1.
	Queues int
}

func (o Options) withDefaults() (Options, error) {
	o.MTU, o.Queues = cmp.Or(o.MTU, DefaultMTU), cmp.Or(o.Queues, 1)
	if o.MTU < MinMTU || o.MTU > MaxMTU {
		return o, fmt.Errorf("an MTU of %d is out of range: use %d to %d", o.MTU, MinMTU, MaxMTU)
	}
	if o.Queues < 1 || o.Queues > MaxQueues {
		return o, fmt.Errorf("%d queues are out of range: use 1 to %d", o.Queues, MaxQueues)
	}
	return o, nil
}

func checkHosts(hosts int) error {
	if hosts < 1 || hosts > MaxHosts {
		return fmt.Errorf("%d hosts are out of range: use 1 to %d", hosts, MaxHosts)
	}
	return nil
}

// network is what every topology has.
type network struct {
	// Hosts lists the hosts in the order of their addresses.
	Hosts []*Host

	opts       Options
	namespaces []*Namespace
	watchdog   *watchdog
	closing    sync.Once
}

// build makes the hosts, has wire give each its interface, and brings them up.
func (n *network) build(hosts int, opts Options, wire func() error) (err error) {
	defer func() {
		if err != nil {
			err = errors.Join(err, n.Close())
		}
	}()
	if n.opts, err = opts.withDefaults(); err != nil {
		return err
	}
	for range hosts {
		ns, err := n.addNamespace(prepareHost)
		if err != nil {
			return err
		}
		n.Hosts = append(n.Hosts, &Host{Namespace: ns, Interface: hostInterface})
	}
	if err := wire(); err != nil {
		return err
	}
	if err := n.raiseHosts(); err != nil {
		return err
	}
	n.watchdog, err = startWatchdog(n.namespaces)
	return err
}

func (n *network) addNamespace(prepare func() error) (*Namespace, error) {
	ns, err := newNamespace()
	if err != nil {
		return nil, err
	}
	n.namespaces = append(n.namespaces, ns)
	return ns, ns.Do(prepare)
}

func (n *network) raiseHosts() error {
	for i, host := range n.Hosts {
		if err := host.configure(i + 1); err != nil {
			return err
		}
	}
	for _, host := range n.Hosts {
		if err := host.awaitLink(host.Interface, host.IPv6.IsValid()); err != nil {
			return err
		}
	}
	return nil
}

// Close kills every process in the network and lets go of its namespaces. Each
// vanishes once the last socket opened in it is closed. Later calls do nothing.
func (n *network) Close() (err error) {
	n.closing.Do(func() {
		for _, ns := range n.namespaces {
			err = errors.Join(err, ns.file.Close())
		}
		if n.watchdog != nil {
			err = errors.Join(err, n.watchdog.sweep())
		}
	})
	return err
}

// closeAfter ties a network that was just built to a test.
func closeAfter[Network interface{ Close() error }](tb testing.TB, n Network, err error) Network {
	tb.Helper()
	if errors.Is(err, ErrNeedRoot) {
		tb.Fatal("this test makes network namespaces, which needs root; run it with `go test -exec sudo`")
	}
	if err != nil {
		tb.Fatalf("build the test network: %v", err)
	}
	tb.Cleanup(func() {
		if err := n.Close(); err != nil {
			tb.Errorf("close the test network: %v", err)
		}
	})
	return n
}

const pairHosts = 2

// A Pair is two hosts at the ends of one veth pair.
type Pair struct {
	network
	A, B *Host
}

// NewPair builds a Pair that carries traffic on return. The caller closes it.
func NewPair(opts Options) (*Pair, error) {
	p := new(Pair)
	err := p.build(pairHosts, opts, func() error {
		p.A, p.B = p.Hosts[0], p.Hosts[1]
		return p.A.connect(p.B.Namespace, p.B.Interface, p.opts)
	})
	if err != nil {
		return nil, err
	}
	return p, nil
}

// StartPair builds a Pair that lasts as long as a test, or fails the test.
func StartPair(tb testing.TB, opts Options) *Pair {
	tb.Helper()
	p, err := NewPair(opts)
	return closeAfter(tb, p, err)
}
