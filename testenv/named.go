package testenv

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const (
	// namesDir is where 'ip netns' looks for namespaces.
	namesDir   = "/run/netns"
	namePrefix = "xroce-"
	// SwitchName names the namespace of a lasting network's bridge or switch.
	SwitchName = namePrefix + "switch"
)

// ErrDifferent reports that Up found another network than it was asked for.
var ErrDifferent = errors.New("a different or incomplete test network exists")

// HostName names the namespace of a lasting network's n'th host, from 1.
func HostName(n int) string { return namePrefix + strconv.Itoa(n) }

// A NamedHost is a host of the lasting network.
type NamedHost struct {
	// Name is what 'ip netns exec' takes.
	Name string
	// Host has no Namespace.
	Host
}

// Up builds the lasting network, whose namespaces have names and stay until
// Down. Two hosts make a Pair, and any other number a Bridge. If that same
// network exists, Up only describes it.
func Up(hosts int, opts Options) ([]NamedHost, error) { return up(hosts, opts, nil) }

func up(hosts int, opts Options, switched *SwitchConfig) ([]NamedHost, error) {
	opts, err := opts.withDefaults()
	if err = cmp.Or(err, checkHosts(hosts)); err != nil {
		return nil, err
	}
	unlock, err := lockNames()
	if err != nil {
		return nil, err
	}
	defer unlock()
	if len(existingNames()) == 0 {
		if err := buildNamed(hosts, opts, switched); err != nil {
			return nil, errors.Join(err, removeNames())
		}
	}
	if !slices.Equal(existingNames(), namesFor(hosts, hosts != pairHosts || switched != nil)) || !runsSwitch(switched) {
		return nil, ErrDifferent
	}
	return describeNamed(hosts, opts)
}

// Down removes the lasting network, and reports whether there was one. Processes
// in it are left running, without their interface.
func Down() (found bool, err error) {
	unlock, err := lockNames()
	if err != nil {
		return false, err
	}
	defer unlock()
	found = len(existingNames()) > 0
	return found, removeNames()
}

// lockNames keeps other processes out of Up and Down.
func lockNames() (unlock func(), err error) {
	if os.Geteuid() != 0 {
		return nil, ErrNeedRoot
	}
	if err := os.MkdirAll(namesDir, 0o755); err != nil {
		return nil, err
	}
	dir, err := os.Open(namesDir)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(dir.Fd()), unix.LOCK_EX); err != nil {
		return nil, errors.Join(fmt.Errorf("lock %s: %w", namesDir, err), dir.Close())
	}
	return func() { _ = dir.Close() }, nil
}

// namesFor lists a network's names, in the order that it makes its namespaces.
func namesFor(hosts int, withSwitch bool) []string {
	var names []string
	for i := range hosts {
		names = append(names, HostName(i+1))
	}
	if withSwitch {
		names = append(names, SwitchName)
	}
	return names
}

func existingNames() []string {
	return slices.DeleteFunc(namesFor(MaxHosts, true), func(name string) bool {
		_, err := os.Stat(filepath.Join(namesDir, name))
		return errors.Is(err, fs.ErrNotExist)
	})
}

func buildNamed(hosts int, opts Options, switched *SwitchConfig) error {
	if switched != nil {
		return buildNamedSwitch(*switched, opts)
	}
	if hosts == pairHosts {
		pair, err := NewPair(opts)
		if err != nil {
			return err
		}
		return errors.Join(pair.name(), pair.Close())
	}
	bridge, err := NewBridge(hosts, opts)
	if err != nil {
		return err
	}
	return errors.Join(bridge.name(), bridge.Close())
}

// name mounts each namespace on a file, which keeps it alive.
func (n *network) name() error {
	if err := shareNames(); err != nil {
		return fmt.Errorf("make %s a shared mount: %w", namesDir, err)
	}
	for i, name := range namesFor(len(n.Hosts), len(n.namespaces) > len(n.Hosts)) {
		path := filepath.Join(namesDir, name)
		if err := os.WriteFile(path, nil, 0o444); err != nil {
			return err
		}
		if err := unix.Mount(n.namespaces[i].Path(), path, "", unix.MS_BIND, ""); err != nil {
			return fmt.Errorf("mount %s: %w", path, err)
		}
	}
	return nil
}

// shareNames sets namesDir up as 'ip netns add' would later. Were it left to
// that, our mounts would be buried under its own and could not be removed.
func shareNames() error {
	share := func() error { return unix.Mount("", namesDir, "", unix.MS_SHARED|unix.MS_REC, "") }
	if err := share(); !errors.Is(err, unix.EINVAL) {
		return err
	}
	if err := unix.Mount(namesDir, namesDir, "", unix.MS_BIND|unix.MS_REC, ""); err != nil {
		return err
	}
	return share()
}

func describeNamed(hosts int, opts Options) ([]NamedHost, error) {
	named := make([]NamedHost, hosts)
	for i := range named {
		host := &named[i]
		host.Name, host.Interface = HostName(i+1), hostInterface
		err := withNamedLink(host.Name, hostInterface, func(link netlink.Link) error {
			if link.Attrs().MTU != opts.MTU || link.Attrs().NumTxQueues != opts.Queues {
				return ErrDifferent
			}
			host.describe(i+1, link)
			return nil
		})
		if err != nil {
			return nil, ErrDifferent
		}
	}
	return named, nil
}

// withNamedLink calls f in a named namespace, with one of its interfaces.
func withNamedLink(name, iface string, f func(netlink.Link) error) error {
	ns, err := openNamespace(filepath.Join(namesDir, name))
	if err != nil {
		return err
	}
	defer ns.file.Close()
	return ns.Do(func() error {
		link, err := netlink.LinkByName(iface)
		if err != nil {
			return err
		}
		return f(link)
	})
}

func removeNames() (err error) {
	_ = stopSwitchProcess() // If there is one and this fails, it ends with its ports.
	for _, name := range existingNames() {
		// An agent would keep its namespace alive, but ends with its interface.
		// These two steps fail where there is nothing left for them to do.
		_ = withNamedLink(name, hostInterface, netlink.LinkDel)
		path := filepath.Join(namesDir, name)
		_ = unix.Unmount(path, unix.MNT_DETACH)
		err = errors.Join(err, os.Remove(path))
	}
	return err
}
