package shm

import (
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// reader is the receiving end of a ring.
type reader struct {
	ring *ring
	at   position
	// train has the envelope of the newest GRH.
	train driver.Train
	// broken is set for good by a record that no writer would make.
	broken bool
}

func newReader(r *ring, from maps.Slot) reader {
	return reader{ring: r, train: driver.Train{Trailer: headLen, Local: true, Caller: from}}
}

func (r *reader) pending() bool { return !r.broken && r.ring.headAt(r.at.offset).Load() != 0 }

// receive delivers records until there are no more, or limit bytes of them have gone.
func (r *reader) receive(to driver.Receiver, limit uint64) {
	for limit += r.at.total(); !r.broken && r.at.total() < limit; {
		h := head(r.ring.headAt(r.at.offset).Load())
		if h == 0 {
			return
		}
		if r.broken = !r.handle(h, to); r.broken {
			to.Corrupt()
			return
		}
		r.at = r.at.after(h)
		r.ring.consumed.Store(r.at.total())
	}
}

func (r *reader) handle(h head, to driver.Receiver) (valid bool) {
	start, length := r.at.offset+headLen, h.length()
	if h&oddLap != r.at.lapFlag() || length < wire.BTHLen || start+length+cacheLine > ringSize {
		return false
	}
	body := r.ring.bytes[start:][:length]
	if h.stride() == 0 {
		return r.readGRH(body)
	}
	if !r.train.Source.IsValid() {
		return false
	}
	r.train.Bytes, r.train.Stride = body, h.stride()
	to.Deliver(&r.train)
	return true
}

func (r *reader) readGRH(body []byte) (valid bool) {
	var grh [wire.GRHLen]byte
	copy(grh[:], body)
	e, valid := wire.ParseGRH(grh[:])
	t := &r.train
	t.Source, t.Dest = e.Source, e.Dest
	t.HopLimit, t.FlowLabel = e.HopLimit, e.FlowLabel
	// No switch has marked it, so it must draw no CNP.
	const ecnBits = 3
	t.TrafficClass = e.TrafficClass &^ ecnBits
	// A group's traffic comes by the network, where its members are known.
	return valid && !e.Dest.IsMulticast() && !e.Source.Is4In6() && !e.Dest.Is4In6()
}

// arm says whether the writer should ring the bell, and reports whether that is a change.
func (r *reader) arm(on bool) (changed bool) {
	var want uint32
	if on {
		want = 1
	}
	if r.ring.wake.Load() == want {
		return false
	}
	r.ring.wake.Store(want)
	return true
}
