package loader

import (
	"fmt"
	"time"

	"github.com/vishvananda/netlink"
)

// peerGrace is how long a veth stays native while its peer cannot take XDP_TX
// frames. A peer that fell back to generic mode sees us within it, and returns.
const peerGrace = 1500 * time.Millisecond

// checkReceives refuses an interface whose packets would never reach the program.
func checkReceives(link netlink.Link) error {
	if ipvlan, ok := link.(*netlink.IPVlan); ok && ipvlan.Mode == netlink.IPVLAN_MODE_L3S {
		return fmt.Errorf("%s is an ipvlan in l3s mode, where arriving packets bypass XDP; use mode l2 or l3", ipvlan.Name)
	}
	return nil
}

// settle moves the program to the mode that suits the interface now.
func (a *Attachment) settle(link netlink.Link) error {
	features, err := a.netdev.features(a.hook.index)
	if err != nil {
		return err
	}
	peerReady := !a.veth || features&featureNDOXmit != 0
	if a.peerReady && !peerReady {
		a.graceEnds = time.Now().Add(peerGrace)
	}
	now := a.nics.read(link, features)
	if peerReady != a.peerReady || now != a.nic {
		a.refusal = nil
	}
	a.peerReady = peerReady
	a.nic = now
	if now.mustNotTry() {
		a.refusal = now.obstacles()
	}

	next := a.choose()
	err = a.place(next)
	if err != nil && next.Mode == Native {
		a.refusal = now.explain(err)
		if a.options.Mode == Native {
			return fmt.Errorf("%s cannot run XDP natively: %w; or else use --mode auto or generic", now.name, a.refusal)
		}
		err = a.place(a.choose())
		if err == nil && a.nics.read(link, features) != now {
			return a.settle(link) // Generic mode turns LRO off, which may have been the obstacle.
		}
	}
	if err != nil {
		return fmt.Errorf("attach the XDP program to %s: %w", link.Attrs().Name, err)
	}
	return nil
}

func (a *Attachment) choose() Placement {
	const deafPeer = "the veth's peer has neither native XDP nor GRO, so it would drop what native XDP sends"
	switch {
	case a.options.Mode == Generic:
		return a.generic("chosen by --mode")
	case a.options.Mode == Native && a.peerReady:
		return Placement{Native, "chosen by --mode", true}
	case a.options.Mode == Native:
		return Placement{Native, "chosen by --mode; applications send all answers, as " + deafPeer, false}
	case a.refusal != nil:
		return a.generic(a.refusal.Error())
	case a.peerReady:
		return Placement{Native, "the driver supports it", true}
	case time.Now().Before(a.graceEnds):
		return Placement{Native, "waiting a moment for the veth's peer to attach too", false}
	}
	return a.generic(deafPeer)
}

// generic allows for VLAN offload. A tag that was stripped from a request stays
// on its socket buffer, unseen by the program, and would be added to an answer
// that has one already.
func (a *Attachment) generic(reason string) Placement {
	if a.tagged.Load() {
		return Placement{Generic, reason + "; applications send all answers, as generic XDP could tag them twice", false}
	}
	return Placement{Generic, reason, true}
}
