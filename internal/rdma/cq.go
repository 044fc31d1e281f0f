package rdma

// A CQListener hears of what a CQ cannot act on by itself.
type CQListener interface {
	// Added follows each completion, also a lost one. Errors count as solicited.
	Added(solicited bool)
	// Overflowed follows the first that is lost.
	Overflowed()
}

// CQ is a ring of completions.
type CQ struct {
	listener    CQListener
	ring        []cqEntry
	head, count int
	overflowed  bool
}

type cqEntry struct {
	Completion
	// sender has a place in its send queue taken until this is polled.
	sender *QP
	// receiver is set if the receive was from the QP's own queue.
	receiver *QP
}

// NewCQ returns an empty CQ.
func NewCQ(depth int, listener CQListener) CQ {
	return CQ{listener: listener, ring: make([]cqEntry, depth)}
}

// Len returns how many completions wait.
func (cq *CQ) Len() int { return cq.count }

// Overflowed reports whether a completion has been lost.
func (cq *CQ) Overflowed() bool { return cq.overflowed }

// EndsWork reports whether the only completion is a successful one that leaves its
// QP's send queue empty.
func (cq *CQ) EndsWork() bool {
	next := &cq.ring[cq.head]
	return cq.count == 1 && next.sender != nil && next.Status == Success && next.sender.Sends.Outstanding() == 0
}

// Pop removes the oldest completion, which is valid until the next is added.
func (cq *CQ) Pop() *Completion {
	entry := &cq.ring[cq.head]
	if entry.sender != nil {
		entry.sender.Sends.unpolled--
	}
	entry.sender, entry.receiver = nil, nil
	cq.head = cq.index(1)
	cq.count--
	return &entry.Completion
}

// MoveTo moves the completions to the ring of an empty CQ, which has room for
// them, and takes that ring as its own.
func (cq *CQ) MoveTo(other *CQ) {
	for i := range cq.count {
		other.ring[i] = cq.ring[cq.index(i)]
	}
	cq.ring, cq.head = other.ring, 0
}

// index returns where the completion i places after the oldest is.
func (cq *CQ) index(i int) int {
	i += cq.head
	if i >= len(cq.ring) {
		return i - len(cq.ring)
	}
	return i
}

// add returns an entry of the QP for the caller to fill, or nil if there is no room,
// which is fatal to the QP.
func (cq *CQ) add(qp *QP, solicited bool) *cqEntry {
	cq.listener.Added(solicited)
	if cq.count < len(cq.ring) && !cq.overflowed {
		entry := &cq.ring[cq.index(cq.count)]
		cq.count++
		entry.Completion = Completion{}
		entry.QPN = qp.Number
		return entry
	}
	if !cq.overflowed {
		cq.overflowed = true
		cq.listener.Overflowed()
	}
	if qp.State != Error {
		qp.Raise(EventQPFatal)
		qp.Fail(ErrOverflow)
	}
	return nil
}

// purge removes the completions of a QP's own work. cq may be nil.
func (cq *CQ) purge(qp *QP) {
	if cq == nil {
		return
	}
	kept := 0
	for i := range cq.count {
		entry := cq.ring[cq.index(i)]
		cq.ring[cq.index(i)] = cqEntry{}
		if entry.sender != qp && entry.receiver != qp {
			cq.ring[cq.index(kept)] = entry
			kept++
		}
	}
	cq.count = kept
}
