package roce

import (
	"slices"

	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// tap shows a capture the packets that no hook sees, in frames that it makes for them.
type tap struct {
	state   *maps.State
	capture func(frame []byte, outgoing bool)
	frame   [link.MaxFrame]byte
}

// newTap returns nil if the context has no way to capture.
func newTap(c *driver.Context) *tap {
	if c.Capture == nil {
		return nil
	}
	return &tap{state: c.State, capture: c.Capture}
}

func (t *tap) open() bool { return t != nil && t.state.Captured() }

func (t *tap) received(train *driver.Train) {
	// The sender has shown it.
	if train.Local || train.Stride <= 0 {
		return
	}
	envelope := train.Envelope()
	template := envelope.Template()
	for packet := range slices.Chunk(train.Bytes, train.Stride) {
		t.show(&template, packet[:max(len(packet)-train.Trailer, 0)], false)
	}
}

func (t *tap) show(template *wire.Template, packet []byte, outgoing bool) {
	room := template.Put(t.frame[:len(t.frame)-wire.ICRCLen])
	if len(packet) >= wire.BTHLen {
		t.capture(t.frame[:template.SealPacket(t.frame[:], copy(room, packet))], outgoing)
	}
}
