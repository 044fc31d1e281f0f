package cm

import (
	"math/rand/v2"
	"testing"
)

// A model is one end of a stream with no device: its messages wait in a list.
type model struct {
	window
	left     int // bytes to write
	finished bool
	flying   []modelMessage
}

type modelMessage struct {
	size int
	imm  uint32
}

func (m *model) post(finished bool) {
	size := m.held
	m.flying = append(m.flying, modelMessage{size, m.send(finished)})
	m.finished = m.finished || finished
}

// step does one thing that an end may do, if it can.
func (m *model) step(t *testing.T, peer *model, random *rand.Rand, largest int) {
	switch random.IntN(4) {
	case 0:
		m.held += m.room(min(m.left, 1+random.IntN(largest)))
		if m.left -= m.held; m.held > 0 || m.left == 0 && !m.finished {
			m.post(m.held == 0)
		}
		return
	case 1:
		m.read += min(m.arrived-m.read, uint64(1+random.IntN(largest)))
	default:
		if len(peer.flying) == 0 {
			return
		}
		message := peer.flying[0]
		peer.flying = peer.flying[1:]
		peer.unacknowledged--
		peer.acknowledged += uint64(message.size)
		if !m.receive(message.size, message.imm) {
			t.Fatalf("%+v refused %+v", m.window, message)
		}
	}
	if m.owesCredit(m.finished) {
		m.post(false)
	}
}

func TestFlowControlNeitherOverrunsNorSticks(t *testing.T) {
	for seed := range uint64(60) {
		random, largest := rand.New(rand.NewPCG(seed, 0)), []int{2, 1000, 200_000}[seed%3]
		total := 1000 * largest
		ends := [2]*model{{left: total}, {left: total * int(seed%2)}}
		done := func(m *model) bool { return m.peerFinished && m.read == m.arrived }
		for turn := 0; !done(ends[0]) || !done(ends[1]); turn++ {
			// Long turns let one end run until it can do no more.
			m, peer := ends[turn%2], ends[1-turn%2]
			for range random.IntN(3000) {
				m.step(t, peer, random, largest)
				if m.receivesTaken > streamReceives || m.written-peer.read > ringSize {
					t.Fatalf("seed %d: %+v has overrun %+v", seed, m.window, peer.window)
				}
			}
			if turn == 10_000 {
				t.Fatalf("seed %d: stuck at %+v and %+v", seed, m.window, peer.window)
			}
		}
		if ends[1].read != uint64(total) {
			t.Errorf("seed %d: %d of %d bytes arrived", seed, ends[1].read, total)
		}
	}
}

func TestFlowControlRefusesALiar(t *testing.T) {
	for name, message := range map[string]modelMessage{
		"more than the ring":      {ringSize + 1, 0},
		"credit for unsent bytes": {0, 1},
		"receives never taken":    {0, 1 << receivesShift},
	} {
		if new(window).receive(message.size, message.imm) {
			t.Errorf("accepted %s", name)
		}
	}
}
