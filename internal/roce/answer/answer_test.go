package answer_test

import (
	"slices"
	"testing"

	"github.com/xroce/xroce/internal/roce/answer"
	"github.com/xroce/xroce/internal/roce/wire"
)

func reply(syndrome wire.Syndrome, psn wire.PSN) answer.Answer {
	return answer.Answer{Operation: wire.Acknowledge, Syndrome: syndrome, PSN: psn}
}

func ack(psn wire.PSN) answer.Answer { return reply(wire.Ack, psn) }
func nak(psn wire.PSN) answer.Answer { return reply(wire.NakSequence, psn) }

func read(psn, end wire.PSN) answer.Answer {
	return answer.Answer{Operation: wire.ReadResponse, PSN: psn, End: end}
}

func TestOrder(t *testing.T) {
	type list = []answer.Answer
	rewound := read(2, 9)
	rewound.Rewound = true
	for name, c := range map[string]struct{ added, repeated, want list }{
		"an ACK gives way to any answer":      {added: list{ack(1), ack(2), read(3, 5)}, want: list{read(3, 5)}},
		"an ACK waits behind a READ":          {added: list{read(1, 3), ack(3), ack(4)}, want: list{read(1, 3), ack(4)}},
		"a NAK outlasts a duplicate's ACK":    {added: list{nak(0), ack(wire.MaxPSN)}, want: list{nak(0)}},
		"a NAK gives way once the gap is met": {added: list{nak(wire.MaxPSN), ack(0)}, want: list{ack(0)}},
		"a repeat goes in PSN order":          {list{read(0, 2), ack(9)}, list{read(4, 6), read(wire.MaxPSN, 0)}, list{read(wire.MaxPSN, 0), read(0, 2), read(4, 6), ack(9)}},
		"a repeat rewinds what is under way":  {list{read(5, 9)}, list{read(2, 9)}, list{rewound}},
		"a repeat skips nothing":              {list{read(2, 9)}, list{read(5, 9)}, list{read(2, 9)}},
	} {
		var q answer.Queue
		for _, a := range c.added {
			q.Add(&a)
		}
		for _, a := range c.repeated {
			q.Repeat(&a)
		}
		if !slices.Equal(q.All(), c.want) {
			t.Errorf("%s: %+v", name, q.All())
		}
	}
}

func TestDuplicatesTakeBoundedRoom(t *testing.T) {
	var q answer.Queue
	for psn := range wire.PSN(10_000) {
		q.Repeat(new(read(psn, psn+1)))
	}
	if q.Len() > 100 {
		t.Errorf("%d answers wait", q.Len())
	}
}

func TestOnlyAFirstAnswersRefusalIsFatal(t *testing.T) {
	for first, left := range map[bool]int{true: 1, false: 2} {
		var q answer.Queue
		q.Add(&answer.Answer{Operation: wire.ReadResponse, HoldsReadSlot: first})
		q.Add(new(ack(1)))
		if fatal := q.Refuse(0, wire.NakAccess); fatal != first || q.Len() != left || q.All()[0].Syndrome != wire.NakAccess {
			t.Errorf("first %t: fatal %t, leaving %+v", first, fatal, q.All())
		}
	}
}
