package capture

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// maxRemembered bounds what a filter keeps of a busy device's flows.
const maxRemembered = 1 << 16

// A filter picks the frames of some local QPs. A connected QP's own number is
// not in what it sends, so those frames are known by their destination.
type filter struct {
	session *client.Session
	qps     []wire.QPN
	// sentTo says, for each destination seen, whether it is a peer of the QPs.
	sentTo map[destination]bool
	packet wire.Packet
}

type destination struct {
	addr netip.Addr
	qpn  wire.QPN
}

func newFilter(session *client.Session, qps []wire.QPN) (*filter, error) {
	f := &filter{session: session, qps: qps, sentTo: map[destination]bool{}}
	for _, qpn := range qps {
		found, err := f.learnPeer(qpn)
		if err != nil {
			return nil, err
		}
		if !found && qpn != wire.ManagementQPN {
			return nil, fmt.Errorf("%s has no QP %#x; `xroce qp %[1]s` lists those that it has", session.Interface, uint32(qpn))
		}
	}
	return f, nil
}

func (f *filter) learnPeer(qpn wire.QPN) (found bool, err error) {
	list, err := client.Call(f.session, protocol.GetQPs, maps.SlotOf(qpn))
	i := slices.IndexFunc(list, func(qp protocol.QPStatus) bool { return qp.QPN == qpn })
	if i >= 0 && list[i].Peer.IsValid() {
		f.sentTo[destination{list[i].Peer, list[i].PeerQPN}] = true
	}
	return i >= 0, err
}

func (f *filter) keeps(frame []byte, outgoing bool) bool {
	if len(f.qps) == 0 {
		return true
	}
	p := &f.packet
	if p.Parse(frame) != nil {
		return false
	}
	if !outgoing && slices.Contains(f.qps, p.DestQPN) {
		return true
	}
	// XDP sees a frame between two local QPs once, as it arrives.
	if !outgoing && p.Source != p.Dest {
		return f.sentTo[destination{p.Dest, p.DestQPN}]
	}
	if p.Opcode.Layout().Has(wire.HasDETH) {
		return slices.Contains(f.qps, p.SourceQPN)
	}
	return f.isPeer(destination{p.Dest, p.DestQPN})
}

// isPeer asks the agent about each new destination, since a QP may connect or
// migrate during the capture.
func (f *filter) isPeer(to destination) bool {
	if known, seen := f.sentTo[to]; seen {
		return known
	}
	if len(f.sentTo) >= maxRemembered {
		clear(f.sentTo)
	}
	f.sentTo[to] = false
	for _, qpn := range f.qps {
		_, _ = f.learnPeer(qpn) // the loss of the agent ends the capture, which reports it
	}
	return f.sentTo[to]
}
