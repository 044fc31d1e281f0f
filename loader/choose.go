package loader

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
)

const chosenByFlag = "chosen by --mode"

// suitsTC says why Auto never tries XDP on a kind of link.
var suitsTC = map[string]string{
	"veth":   "XDP would cost a veth its segmentation offload",
	"netkit": "netkit has no XDP",
	"bridge": "a bridge has no XDP",
}

// checkReceives refuses an interface whose packets would never reach the program.
func checkReceives(link netlink.Link) error {
	if ipvlan, ok := link.(*netlink.IPVlan); ok && ipvlan.Mode == netlink.IPVLAN_MODE_L3S {
		return fmt.Errorf("%s is an ipvlan in l3s mode, where arriving packets bypass XDP and tc; use mode l2 or l3", ipvlan.Name)
	}
	return nil
}

// againstXDP returns why Auto does not even ask the driver, or "".
func againstXDP(link netlink.Link, n nic, foreign *ForeignProgramError) string {
	switch {
	case suitsTC[link.Type()] != "":
		return suitsTC[link.Type()]
	case n.known && !n.hasXDP():
		return "the driver has no native XDP"
	case foreign != nil:
		return foreign.Cause()
	case n.mustNotTry():
		return n.obstacles().Error()
	}
	return ""
}

// settle moves the program to the mode that suits the interface now.
func (a *Attachment) settle(link netlink.Link) error {
	now, err := a.nics.read(link, a.netdev)
	if err != nil {
		return err
	}
	if now != a.nic {
		a.nic = now
		a.refusal = nil
	}
	if foreign := foreignXDP(link, a.residents); foreign != nil {
		a.foreign = foreign
	}

	switch a.options.Mode {
	case Auto:
		err = a.settleAuto(link)
	case TC:
		err = a.settleTC(link, chosenByFlag)
	default:
		err = a.settleXDP(link)
	}
	if err != nil {
		return fmt.Errorf("attach to %s: %w", now.name, err)
	}
	return nil
}

func (a *Attachment) settleAuto(link netlink.Link) error {
	if reason := againstXDP(link, a.nic, a.foreign); reason != "" {
		return a.settleTC(link, reason)
	}
	if a.refusal == nil {
		err := a.place(Placement{Mode: Native, Reason: "the driver supports it", Replies: true})
		if !a.refused(err) {
			return err
		}
	}
	return a.settleTC(link, a.refusal.Error())
}

func (a *Attachment) settleTC(link netlink.Link, reason string) error {
	next := Placement{Mode: TC, Reason: reason, Replies: true}
	if next.GenericPeer = a.hook.peerIsGeneric(link); next.GenericPeer {
		next.leaveAnswers("the veth's peer is in generic mode, which misses what tc sends")
	}
	return a.place(next)
}

// refused reports whether an error is the driver's, and keeps the reason.
func (a *Attachment) refused(err error) bool {
	refusal, is := errors.AsType[*hookError](err)
	if is {
		a.refusal = a.nic.explain(refusal.error)
	}
	return is
}

func (a *Attachment) settleXDP(link netlink.Link) error {
	if foreign := foreignXDP(link, a.residents); foreign != nil {
		return foreign
	}
	next := Placement{Mode: a.options.Mode, Reason: chosenByFlag, Replies: true}
	switch {
	case next.Mode == Native && a.nic.deafPeer:
		next.leaveAnswers("the veth's peer has neither native XDP nor GRO, so it would drop what native XDP sends")
	case next.Mode == Generic && a.tagged.Load():
		// A tag that was stripped from a request stays on its socket buffer, unseen by
		// the program, and would be added to an answer that has one already.
		next.leaveAnswers("generic XDP could tag them twice")
	}
	err := a.place(next)
	if next.Mode == Native && a.refused(err) {
		return fmt.Errorf("it cannot run XDP natively: %w; or else use --mode auto", a.refusal)
	}
	return err
}

func (p *Placement) leaveAnswers(because string) {
	p.Reason += "; applications send all answers, as " + because
	p.Replies = false
}
