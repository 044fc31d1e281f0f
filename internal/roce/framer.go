package roce

import (
	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/roce/requester"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// frameBurst is how many frames of one QP leave together.
const frameBurst = 16

// framer is a driver.Sender on a link that takes Ethernet frames.
type framer struct {
	link.Link
	// mirror, if not nil, leads to the hook. No network sends a frame back to where it came
	// from, so that gets a copy for a group's local members, or for a capture.
	mirror link.Link
	state  *maps.State

	template *wire.Template
	frame    []byte
}

func (f *framer) Burst() int { return frameBurst }

// Window is half of a veth's ring.
func (f *framer) Window(int) int { return requester.Window }

func (f *framer) Uncouple() {}

func (f *framer) Next(t *wire.Template, _ wire.QPN) []byte {
	f.template = t
	f.frame = f.Frame()
	return t.Put(f.frame)
}

func (f *framer) Queue(n int) {
	frame := f.frame[:f.template.SealPacket(f.frame, n)]
	if f.mirrors(f.template) {
		f.mirror.Queue(copy(f.mirror.Frame(), frame))
	}
	f.Link.Queue(len(frame))
}

func (f *framer) mirrors(t *wire.Template) bool {
	return f.mirror != nil && (t.Multicast() || f.state.Captured())
}

// makeRoom reports whether one more frame can be queued.
func (f *framer) makeRoom() bool {
	if f.mirror != nil && f.mirror.Room() == 0 {
		f.mirror.Flush()
	}
	if f.Room() == 0 {
		f.Flush()
	}
	return f.Room() > 0
}

// Flush sends the copies first, so that a capture shows a request before the ACK that it draws.
func (f *framer) Flush() bool {
	if f.mirror != nil {
		f.mirror.Flush()
	}
	return f.Link.Flush()
}
