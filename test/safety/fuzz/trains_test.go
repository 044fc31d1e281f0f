package fuzz_test

import (
	"testing"
	"time"

	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/testenv/simnet"
	"github.com/xroce/xroce/verbs"
)

// train returns a packet and its followers, which mostly differ only in their PSNs.
func (q *target) train(t *tape, p packet) driver.Train {
	train := driver.Train{Source: q.envelope.Source, Dest: q.envelope.Dest, Trailer: pick(t, 0, wire.ICRCLen)}
	train.Stride = wire.PacketLen(p.Opcode, p.length) + train.Trailer
	for range pick(t, 1, 1, 2, 3, 1+t.below(40)) {
		next := make([]byte, train.Stride)
		copy(wire.PutPacket(next, &p.Header, p.length), filler)
		if t.oneIn(16) {
			next[t.below(48)%len(next)] ^= byte(t.uint(1))
		}
		train.Bytes = append(train.Bytes, next...)
		p.PSN = p.PSN.Add(1)
	}
	if t.oneIn(16) {
		train.Bytes = train.Bytes[:t.below(len(train.Bytes))]
	}
	if t.oneIn(16) {
		train.Stride = int(t.uint(2))
	}
	train.Bytes = train.Bytes[:len(train.Bytes):len(train.Bytes)]
	return train
}

// FuzzTrains is FuzzResponder and FuzzRequester for the responder in the process.
func FuzzTrains(f *testing.F) {
	fuzz(f, func(tb testing.TB) func(*testing.T, *tape) {
		net := simnet.New(tb)
		net.Sockets = true
		w := newWorldOn(tb, net)
		return func(t *testing.T, tp *tape) {
			for tp.more() {
				q := w.newTarget(tp, pick(tp, verbs.RC, verbs.RC, verbs.XRCTarget, verbs.UC, verbs.UD), pick(tp, 0, verbs.AllExtensions))
				asks := q.Config().Type == verbs.RC && tp.oneIn(3)
				if asks {
					_, err := q.PostSend(q.work(tp, 1))
					must(err)
				}
				for tp.more() && q.shared.Accepts != 0 {
					p := q.request(tp, pick(tp, 0, 0, 0, 0, 0, 0, -1, 2))
					if asks && tp.oneIn(2) {
						p = q.response(tp, wire.PSN(q.shared.Report.UnackedPsn))
					}
					w.InjectTrain(q.train(tp, p))
					w.net.Run(10 * time.Microsecond)
				}
				q.close()
			}
			w.checkGuards(t)
		}
	})
}
