package cmcore

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/internal/roce/wire"
)

// A Memo is what a client keeps of a connection, so that the next Manager of the
// device can still end it, or hear of its end.
type Memo struct {
	Route      Route
	ID, PeerID mad.CommID
	PeerGUID   mad.GUID
	PeerQPN    wire.QPN
}

func (e *endpoint) memo() Memo { return Memo{e.route, e.id, e.peerID, e.peerQP.guid, e.peerQP.qpn} }

// takeoverGrace is how long clients have to find a new Manager and restore their IDs.
const takeoverGrace = time.Second

// TakeOver says that there was a Manager before. For a while, ports and connections
// that are unknown are not denied, and peers resend.
func (m *Manager) TakeOver(now mono.Time) { m.answers.emptyUntil(now.Add(takeoverGrace)) }

func (m *Manager) restore(c *Client, command *Command) *Error {
	memo := command.Memo
	if c.ids[command.ID] != nil || m.byID[memo.ID] != nil || !memo.Route.Peer.IsValid() {
		return Errorf(unix.EINVAL, "connection %#x cannot be restored", uint32(memo.ID))
	}
	if err := c.checkQP(command.Offer.QPN); err != nil {
		return err
	}
	e, err := m.newEndpoint(c, command.ID)
	if err != nil {
		return err
	}
	e.state, e.opened, e.route, e.qpn, e.terms = established, true, memo.Route, command.Offer.QPN, command.Offer.Terms
	e.id, e.peerID, e.peerKnown, m.byID[memo.ID] = memo.ID, memo.PeerID, true, e
	// A client's word must not make another's connection stale.
	if e.peerQP = (peerQP{memo.Route.Peer, memo.PeerGUID, memo.PeerQPN}); m.byPeerQP[e.peerQP] == nil {
		m.byPeerQP[e.peerQP] = e
	}
	return nil
}
