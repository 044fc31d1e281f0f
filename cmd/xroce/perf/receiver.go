package perf

import (
	"fmt"

	"github.com/xroce/xroce/verbs"
)

// receiver keeps the receive queues of a SEND test stocked. It does nothing on
// an end that receives nothing.
type receiver struct {
	s *session
	// spent lists the receives that have completed and are not posted again yet.
	spent    []arrival
	requests []verbs.RecvWR
	meter    meter

	// length is what each completion of the round must report.
	length int
	// count is how many messages have arrived in the round.
	count int

	stocked bool
	// posted says, under verification, which of each lane's slots await a message.
	posted [][]bool
}

// arrival says which buffer a message landed in, and which QP it came to. With
// an SRQ, the lane that owns the buffer may be another QP's.
type arrival struct {
	lane, slot int
	qpn        verbs.QPN
}

func (r *receiver) init(s *session) {
	r.s = s
	if !s.receives() {
		return
	}
	r.spent = make([]arrival, 0, s.lanes*s.recvDepth)
	r.requests = make([]verbs.RecvWR, 0, s.recvDepth)
	if s.verifies {
		for range s.lanes {
			r.posted = append(r.posted, make([]bool, s.recvDepth))
		}
	}
}

// stock fills the queues of an unverified test, once: every receive has room for
// the largest size, and is posted again as soon as it completes.
func (r *receiver) stock() error {
	if r.stocked || !r.s.receives() || r.s.verifies {
		return nil
	}
	r.stocked = true
	for lane := range r.s.lanes {
		for range r.s.recvDepth {
			r.spent = append(r.spent, arrival{lane: lane})
		}
	}
	return r.post(r.s.largest())
}

// stockRound clears and posts the slots of a verified round. Those that lost
// messages left posted are used as they are.
func (r *receiver) stockRound(round round) error {
	for _, a := range r.spent {
		r.posted[a.lane][a.slot] = false
	}
	r.spent = r.spent[:0]
	for lane, posted := range r.posted {
		for slot := range round.count {
			if !posted[slot] {
				posted[slot] = true
				clear(r.s.message(r.s.sink, lane, slot, round.size))
				r.spent = append(r.spent, arrival{lane: lane, slot: slot})
			}
		}
	}
	return r.post(max(round.size, r.s.minSlot))
}

// restock posts again what has completed, unless it has yet to be checked.
func (r *receiver) restock() error {
	if len(r.spent) == 0 || r.s.verifies {
		return nil
	}
	return r.post(r.s.largest())
}

// post posts the spent receives, with one call for each run of the same lane.
func (r *receiver) post(size int) (err error) {
	s := r.s
	for i, a := range r.spent {
		r.requests = append(r.requests, verbs.RecvWR{
			ID:    receiveID | uint64(a.slot<<laneBits|a.lane),
			Local: s.sink.Slice(s.offset(a.lane, a.slot, size), s.headroom+size),
		})
		if i+1 < len(r.spent) && r.spent[i+1].lane == a.lane {
			continue
		}
		if s.srq != nil {
			_, err = s.srq.PostRecv(r.requests...)
		} else {
			_, err = s.qps[a.lane].PostRecv(r.requests...)
		}
		if r.requests = r.requests[:0]; err != nil {
			return err
		}
	}
	r.spent = r.spent[:0]
	return nil
}

func (r *receiver) begin(round round) { r.length, r.count = r.s.headroom+round.size, 0 }

func (r *receiver) complete(c *verbs.Completion) error {
	if c.Len != r.length {
		return fmt.Errorf("a message of %d bytes arrived in place of %d: give both ends the same -s and -n",
			c.Len-r.s.headroom, r.length-r.s.headroom)
	}
	r.count++
	r.spent = append(r.spent, arrival{lane: int(c.ID & laneMask), slot: int(c.ID &^ receiveID >> laneBits), qpn: c.QPN})
	return nil
}
