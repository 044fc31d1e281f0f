package verbs

import (
	"cmp"
	"container/heap"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/requester"
)

// Progress does what XDP has left for the library, once, without blocking. No
// program has to call it. One that spins on registered memory, or serves READs
// with a core to spare, saves the background goroutine's wake-up by doing so.
func (d *Device) Progress() {
	if d.enter() != nil {
		return
	}
	d.pollOnce(d.now())
	d.mu.Unlock()
}

// pass is one turn of the engine. The inbox comes before the timers, so that an
// ACK that has arrived never counts as late.
func (d *Device) pass(now mono.Time) {
	d.drain(now)
	if d.timers.next() <= now {
		d.expire(now)
	}
	d.transmit(now)
}

// releaseEvery is how many inbox entries are read before XDP gets their space back.
const releaseEvery = 32

// drain handles the records that are in the inbox now, and none that come later.
func (d *Device) drain(now mono.Time) {
	inbox := &d.state.Inbox
	if inbox.Empty() {
		return
	}
	end := inbox.End()
	d.space.Recheck()
	for record, payload := inbox.Next(end); record != nil; record, payload = inbox.Next(end) {
		if qp := d.qps.entries[record.Qp]; qp != nil && qp.generation == record.Generation {
			qp.noteArrival(record, now)
			qp.handle(record, payload, now)
		}
		if d.drained++; d.drained%releaseEvery == 0 {
			inbox.Release()
		}
	}
	inbox.Release()
}

// fence waits out running programs and executes what they have accepted. After
// it, nothing that was revoked before it is in use.
func (d *Device) fence() {
	d.state.Quiesce()
	d.drain(d.now())
}

func (d *Device) expire(now mono.Time) {
	for d.timers.next() <= now {
		qp := d.timers[0]
		d.timers.remove(qp)
		if qp.sending() {
			switch qp.requester.Expire(now) {
			case requester.AckTimeout:
				d.counters.AckTimeouts++
				d.control.Suspect(qp.path().route.Ends)
			case requester.TailProbe:
				d.counters.TailProbes++
			case requester.NoExpiry:
			}
		}
		if qp.pacedUntil > now {
			d.timers.ensure(qp, qp.pacedUntil)
			qp.advance()
		} else {
			qp.resume()
		}
	}
}

// correctTimers puts right the first of the timers, so that nobody is woken for
// a deadline that has since moved.
func (d *Device) correctTimers() {
	for len(d.timers) > 0 {
		qp := d.timers[0]
		deadline := cmp.Or(qp.pacedUntil, mono.Never)
		if qp.sending() {
			deadline = min(deadline, qp.requester.Deadline())
		}
		if deadline <= qp.timerAt {
			return
		}
		d.timers.remove(qp)
		d.timers.ensure(qp, deadline)
	}
}

// nextDue returns when the next pass is needed, if no packet arrives.
func (d *Device) nextDue() mono.Time { return min(d.timers.next(), d.transmitDue) }

// timers is a heap of QPs. A QP's place is no later than its deadline, and is put
// right only when it comes up, so that progress costs nothing here.
type timers []*QP

func (t timers) next() mono.Time {
	if len(t) == 0 {
		return mono.Never
	}
	return t[0].timerAt
}

func (t *timers) ensure(qp *QP, deadline mono.Time) {
	if deadline >= qp.timerAt {
		return
	}
	present := qp.timerAt != mono.Never
	qp.timerAt = deadline
	if present {
		heap.Fix(t, qp.timerIndex)
	} else {
		heap.Push(t, qp)
	}
}

func (t *timers) remove(qp *QP) {
	if qp.timerAt != mono.Never {
		heap.Remove(t, qp.timerIndex)
		qp.timerAt = mono.Never
	}
}

func (t timers) Len() int           { return len(t) }
func (t timers) Less(i, j int) bool { return t[i].timerAt < t[j].timerAt }

func (t timers) Swap(i, j int) {
	t[i], t[j] = t[j], t[i]
	t[i].timerIndex, t[j].timerIndex = i, j
}

func (t *timers) Push(x any) {
	qp, _ := x.(*QP)
	qp.timerIndex = len(*t)
	*t = append(*t, qp)
}

func (t *timers) Pop() any {
	last := len(*t) - 1
	qp := (*t)[last]
	(*t)[last], *t = nil, (*t)[:last]
	return qp
}
