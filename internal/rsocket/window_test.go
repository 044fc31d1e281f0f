package rsocket

import (
	"math/rand/v2"
	"testing"

	"github.com/xroce/xroce/verbs"
)

type grant struct {
	limit  uint16
	buffer verbs.Region
}

func appendGrants(grants []grant, in *recvWindow) []grant {
	for in.owesBuffer() || in.owesCredit() {
		g := grant{limit: uint16(in.credit())}
		if in.owesBuffer() {
			offset, _ := in.offer()
			g.buffer = verbs.Region{Addr: uint64(offset), Len: in.half}
		}
		grants = append(grants, g)
	}
	return grants
}

// TestWindowsAgree runs a sender against a receiver, with delays each way and past the
// wrap of the credits. Neither may refuse the other, and they must never both wait.
func TestWindowsAgree(t *testing.T) {
	for _, credits := range []uint16{2, 16, 17, 384} {
		random := rand.New(rand.NewPCG(1, uint64(credits)))
		in := newRecvWindow(1002, credits)
		out := newSendWindow(greeting{credits: credits, buffer: verbs.Region{Len: in.half}})
		var sizes []int
		var grants []grant
		for written, messages := uint64(0), 0; messages < 1<<17; {
			grants = appendGrants(grants, &in)
			switch step := random.IntN(4); {
			case out.room()+len(sizes)+len(grants)+in.unread() == 0:
				t.Fatalf("both wait, with %+v and %+v", out, in)
			case step == 0 && out.room() > 0:
				size := min(out.room(), 1+random.IntN(1+messages%40))
				if to := out.take(size); int(to.Addr) != in.offset(written) || written+uint64(size)-in.read > uint64(in.size()) {
					t.Fatalf("byte %d went to %d, with %+v", written, to.Addr, in)
				}
				sizes = append(sizes, size)
				written += uint64(size)
				messages++
			case step == 1 && len(sizes) > 0:
				if !in.arrive(sizes[0]) {
					t.Fatalf("%+v refused %d bytes", in, sizes[0])
				}
				sizes = sizes[1:]
			case step == 2 && len(grants) > 0:
				if g := grants[0]; g.buffer.Len > 0 && !out.offer(g.buffer) || !out.credit(g.limit) {
					t.Fatalf("%+v refused %+v", out, g)
				}
				grants = grants[1:]
			case step == 3:
				in.read += uint64(min(in.unread(), random.IntN(20)))
			}
		}
	}
}

func TestMessagesPastTheCreditAreRefused(t *testing.T) {
	in := newRecvWindow(100, 2)
	for i, want := range []bool{true, true, false} {
		if got := in.arrive(1); got != want {
			t.Errorf("with two credits, message %d was admitted: %v", i, got)
		}
	}
}
