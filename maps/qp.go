package maps

import (
	"sync/atomic"

	"github.com/xroce/xroce/bpf"
	"github.com/xroce/xroce/internal/rdma"
)

// QPGeneration tells apart the lives of one QP record.
type QPGeneration uint32

// Renew starts a life of a QP that accepts nothing, and so disowns whatever the inbox
// may yet say of the last.
func (q *QP) Renew(kind rdma.QPType) QPGeneration {
	q.Generation++
	q.Report = Report{Exists: 1, Type: uint8(kind)}
	return QPGeneration(q.Generation)
}

// Configure gives the responder a QP's attributes. Each is one word, so any may change
// under it. domain is the PD or, for an XRC target, the XRC domain.
func (q *QP) Configure(service uint8, domain rdma.DomainID, recvQueue RecvQueueIndex, mtu rdma.MTU, a *rdma.Attr) {
	q.Service = service
	q.Pd = uint32(domain)
	q.RecvQueue = uint32(recvQueue)
	q.Access = uint32(a.Access)
	q.PeerQpn = uint32(a.PeerQPN)
	q.Qkey = uint32(a.QKey)
	q.Pkey = uint16(a.PKey)
	q.Mtu = uint32(mtu)
	q.MaxReads = uint32(a.MaxPeerReads)
	q.MinRnrTimer = a.MinRNRTimer
}

// SetExtensions says which the responder uses, and which more it takes from a peer that
// has agreed to them already.
func (q *QP) SetExtensions(used, offered rdma.Extensions) {
	q.Extensions, q.Offered = uint16(used), uint16(offered)|uint16(bpf.XDPExtensionEXTENSION_OFFERS)
}

// Start has the responder accept packets, the first request with the given PSN. It
// comes after Configure, SetPath and SetRouting.
func (q *QP) Start(accepts uint32, first rdma.PSN, notices uint8) {
	q.Responder = Responder{ExpectedPsn: uint32(first)}
	q.Retired, q.ReadsRetired, q.LibraryAnswers = 0, 0, 0
	q.FirstPsn, q.TakesTrains = 0, 0
	q.Notices = uint32(notices)
	clear(q.ReplayPsns[:])
	atomic.StoreUint32(&q.Accepts, accepts)
}

// Stop undoes Start. The responder has let go of the QP after the next State.Quiesce.
func (q *QP) Stop() { atomic.StoreUint32(&q.Accepts, 0) }

// TakeReceive removes the receive that a message had begun to fill, from a QP that the
// responder has let go of.
func (q *QP) TakeReceive() (queue RecvQueueIndex, slot rdma.RecvSlot, ok bool) {
	r := &q.Responder
	ok = r.HoldsReceive != 0
	r.HoldsReceive = 0
	return RecvQueueIndex(r.ReceiveQueue), rdma.RecvSlot(r.Receive.Slot), ok
}

// Fills reports whether a message is filling a receive of a ring that has been closed,
// and then quiesced.
func (q *QP) Fills(queue RecvQueueIndex) bool {
	return q.Responder.HoldsReceive != 0 && RecvQueueIndex(q.Responder.ReceiveQueue) == queue
}

// InMessage reports whether the responder has had the first packet of a message and not the last.
func (q *QP) InMessage() bool { return q.Responder.Operation != 0 }

// Retire says that so many queued operations have been executed since Start, and that
// no answer to a later one can overtake theirs.
func (q *QP) Retire(executed uint32) { atomic.StoreUint32(&q.Retired, executed) }

// RetireRead frees the slot of a queued READ or atomic. It comes before the answer
// leaves, as the peer may send its next at once.
func (q *QP) RetireRead() { atomic.AddUint32(&q.ReadsRetired, 1) }

// FetchesAnswered counts, modulo 2^16, the answers with data that the responder has sent itself.
func (q *QP) FetchesAnswered() uint16 { return q.Responder.FetchesAnswered }

// SetLibraryAnswers says whether the responder should leave every answer to the library,
// also for what it executes itself. It takes them back if a request comes twice.
func (q *QP) SetLibraryAnswers(all bool) { atomic.StoreUint32(&q.LibraryAnswers, word(all)) }

// AnswersLeftToLibrary reports what SetLibraryAnswers, or the responder, has last said.
func (q *QP) AnswersLeftToLibrary() bool { return atomic.LoadUint32(&q.LibraryAnswers) != 0 }

// SetPath gives the responder the template of one of the two paths. If a neighbour
// changes under a running responder, a torn copy costs one reply.
func (q *QP) SetPath(which uint32, p Path) { q.Paths[which] = p }

// SetRouting says which path is in use, and what the other holds. It comes after SetPath.
func (q *QP) SetRouting(routing uint32) { atomic.StoreUint32(&q.Routing, routing) }

// AskNotices asks to hear of each of the notices once.
func (q *QP) AskNotices(notices uint8) { atomic.OrUint32(&q.Notices, uint32(notices)) }

// ClearNotices undoes AskNotices.
func (q *QP) ClearNotices(notices uint8) { atomic.AndUint32(&q.Notices, ^uint32(notices)) }

// TakeTrains lets the hook steer the QP's trains to the context's socket, until the next Start.
func (q *QP) TakeTrains() {
	if q.TakesTrains == 0 {
		atomic.StoreUint32(&q.TakesTrains, 1)
	}
}

func word(set bool) uint32 {
	if set {
		return 1
	}
	return 0
}
