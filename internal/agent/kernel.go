package agent

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"

	"github.com/xroce/xroce/internal/agent/cgroup"
	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/hostnet"
	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/link/udp"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/maps"
)

// kernelBackend is the backend whose responder runs in a hook of the interface.
type kernelBackend struct{ *Agent }

func (a kernelBackend) open(iface *net.Interface) (err error) {
	if err := loader.CheckPrivileges(); err != nil {
		return fmt.Errorf("attach to %s: %w; or use `xroce run` as it is, since programs run without attaching", iface.Name, err)
	}
	if err := loader.Probe(); err != nil {
		return fmt.Errorf("attach to %s: %w", iface.Name, err)
	}
	if err := a.checkZeroCopy(iface.Name); err != nil {
		return err
	}
	a.cgroups, err = cgroup.Open()
	a.warn("cannot keep programs within their cgroups", err)
	inherited, err := a.claim(iface)
	if err != nil {
		return err
	}
	if inherited.Addresses != nil {
		a.installed = inherited.Addresses
	}
	a.firewall = newFirewallGuard(a.device, a.namespace, a.warn)
	if a.network, err = hostnet.Open(a.index, (*observer)(a.Agent), a.log); err != nil {
		return err
	}
	return a.adopt(inherited)
}

func (a kernelBackend) start() error {
	follow, err := a.firewall.start(a.network, a.stopping)
	if err != nil {
		return err
	}
	a.background.Go(follow)
	if err := a.attach(); err != nil {
		return err
	}
	a.background.Go(a.watchGateways)
	return nil
}

func (a kernelBackend) stop(leaving bool) error {
	if a.firewall != nil {
		a.firewall.stop()
	}
	switch {
	case a.attachment == nil:
	case leaving:
		a.attachment.Abandon()
	default:
		return a.attachment.Close()
	}
	return nil
}

func (a kernelBackend) close(leaving bool) {
	if a.device != nil {
		a.warn("cannot unload the program", a.device.Close())
	}
	if a.cause != nil && !leaving {
		a.warn("cannot remove the program from an interface that has moved", RemoveMoved(a.namespace, a.programs...))
	}
	if a.cgroups != nil {
		_ = a.cgroups.Close()
	}
}

func (a kernelBackend) stateChanged() {
	a.warn("cannot record the link's speed", a.device.SetLinkSpeed(a.state.Speed))
	a.warn("cannot follow the firewall", a.firewall.inbound.setState(a.state))
	a.installAddresses()
	if a.attachment != nil {
		a.attachment.SetTagged(a.hasVLANs())
	}
}

func (a kernelBackend) describe(status *protocol.Status) {
	a.warn("cannot follow the firewall", a.firewall.review())
	placement := a.attachment.Placement()
	status.Mode, status.ModeReason, status.XDPReplies = placement.Mode.String(), placement.Reason, placement.Replies
	status.Program = uint32(a.attachment.Program())
}

func (a kernelBackend) reachesNetwork() error { return nil }

func (a kernelBackend) slots(int) int { return maps.MaxContexts }

func (a kernelBackend) contextCost() int {
	return a.device.ContextCost() + socketCost + udp.SteeredBuffer
}

func (a kernelBackend) newContext(t *tenant) ([]*os.File, error) {
	// The program may have been started just after a change to the rules.
	a.warn("cannot follow the firewall", a.firewall.review())
	owner := loader.Owner{PID: t.peer.PID, UID: int(t.peer.UID), Queue: noQueue, Process: t.peer.process}
	err := a.namespace.Do(func() (err error) {
		t.steered, owner.Port, err = udp.BindSteered()
		return err
	})
	if err != nil {
		return nil, err
	}
	var context *loader.Context
	err = t.allocate(a.contextCost(), func(maker loader.MapMaker) (err error) {
		context, err = a.device.NewContextBy(maker, t.slot, owner)
		return err
	})
	if err != nil {
		return nil, err
	}
	t.context, t.secret = context, context.Secret
	t.trains = !t.peer.own && a.sendsTrains()
	t.disableAtEnd()
	shared, err := context.Files()
	if err != nil {
		return nil, err
	}
	files := make([]*os.File, protocol.HookedFiles)
	err = a.namespace.Do(func() (err error) {
		var failures [protocol.HookedFiles]error
		files[0], failures[0] = t.bindSocket(shared.Memory)
		files[1], failures[1] = loader.Duplicate(a.device.Local.FD())
		files[2], failures[2] = link.BindTrains(a.index)
		files[3], failures[3] = loader.Duplicate(int(t.steered.Fd()))
		return errors.Join(failures[:]...)
	})
	if err != nil {
		ipc.CloseFiles(files)
		return nil, errors.Join(err, shared.Close())
	}
	if t.queue != noQueue {
		a.warn("cannot record a context's queue", context.SetQueue(t.queue))
	}
	return slices.Concat(files, shared.List()), nil
}

func (a kernelBackend) sendsTrains() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.attachment != nil && a.attachment.Placement().SendsTrains()
}

func (a kernelBackend) setGroup(group netip.Addr, members []wire.QPN) error {
	return a.device.SetGroup(group, members)
}

func (a kernelBackend) counters() (map[string]uint64, error) {
	counters, err := a.device.Counters()
	if err != nil {
		return nil, err
	}
	counters["firewall_refusals"] = a.network.Refusals()
	counters["firewall_checked"], counters["drop_firewall"], err = a.device.FirewallCounts()
	return counters, err
}

func (a kernelBackend) startCapture() (*os.File, error) {
	ring, err := a.device.StartCapture()
	if err != nil {
		return nil, err
	}
	defer ring.Close()
	return loader.Duplicate(ring.FD())
}

func (a kernelBackend) stopCapture() error { return a.device.StopCapture() }
