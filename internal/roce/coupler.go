package roce

import (
	"errors"
	"time"

	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/wire"
)

const (
	// firstFrames start a burst of posts, before its trains.
	firstFrames = 2
	// changeTime is the longest wait for frames to leave before trains follow them.
	changeTime = time.Millisecond
)

// coupler is a driver.Sender that sends a batch as trains if that is cheaper, and else
// frame by frame. The wire shows the same packets either way. They leave by different
// queues, so it changes from one to the other only when that has emptied.
type coupler struct {
	frames *framer
	trains *link.Trains
	batch  link.TrainBatch[wire.Template]
	// template is that of the packet that Next has started.
	template wire.Template
	flow     wire.Flow
	// mirrored is set if the batch has a packet of which the hook needs a copy.
	mirrored bool

	// So many of the batch's trains, or of its packets as frames, have been handed over.
	flushed, framed int
	// framesSent counts frames since the last train.
	framesSent   int
	waitingSince mono.Time
}

func newCoupler(frames *framer, trains *link.Trains) *coupler {
	return &coupler{frames: frames, trains: trains, batch: link.NewTrainBatch[wire.Template]()}
}

// Room is 0 while a batch is partly gone, since how it leaves was chosen for what it had then.
func (c *coupler) Room() int {
	if c.flushed > 0 || c.framed > 0 {
		return 0
	}
	return link.MaxTrains - c.batch.Queued()
}

func (c *coupler) Burst() int {
	if c.trains.Refused() {
		return c.frames.Burst()
	}
	return link.TrainPackets
}

// Window lets two trains be built while two are read, where they arrive whole.
func (c *coupler) Window(mtu int) int {
	if !c.trains.Offloaded() {
		return c.frames.Window(mtu)
	}
	return 4 * link.TrainPackets
}

func (c *coupler) Next(t *wire.Template, _ wire.QPN) []byte {
	if *t != c.template {
		c.template = *t
		c.batch.Uncouple()
	}
	return c.batch.Packet()
}

func (c *coupler) Uncouple() { c.batch.Uncouple() }

func (c *coupler) Queue(n int) {
	c.batch.Queue(n+wire.ICRCLen, &c.template)
	c.mirrored = c.mirrored || c.frames.mirrors(&c.template)
}

func (c *coupler) Flush() bool {
	c.batch.Uncouple()
	if c.batch.Queued() == 0 {
		return c.frames.Flush()
	}
	if c.framed == 0 && c.prefersTrains() {
		if !c.framesHaveLeft() || !c.sendTrains() {
			return false
		}
		if !c.trains.Refused() {
			c.clear()
			return true
		}
		for _, t := range c.batch.Trains()[:c.trains.Taken()] {
			c.framed += t.Packets
		}
	}
	c.waitingSince = 0
	return (!c.mirrored || c.trains.Drained()) && c.sendFrames()
}

func (c *coupler) prefersTrains() bool {
	switch {
	case c.trains.Refused():
		return false
	case c.flushed > 0:
		return true
	case c.mirrored:
		return false
	default:
		// A train costs the kernel a little more than a frame.
		return c.batch.Queued() >= 2*len(c.batch.Trains()) || !c.trains.Drained()
	}
}

// framesHaveLeft does not wait for the few that start a burst, since drivers are slow to
// say that they have gone.
func (c *coupler) framesHaveLeft() bool {
	if !c.frames.Flush() {
		return false
	}
	if c.framesSent > firstFrames && !c.frames.Drained() {
		now := mono.Now()
		if c.waitingSince == 0 {
			c.waitingSince = now
		}
		if now.Sub(c.waitingSince) < changeTime {
			return false
		}
	}
	c.framesSent, c.waitingSince = 0, 0
	return true
}

func (c *coupler) sendTrains() bool {
	for trains := c.batch.Trains(); c.flushed < len(trains); c.flushed++ {
		t := &trains[c.flushed]
		c.flow.Follow(&t.Route)
		for i := range t.Packets {
			c.flow.Seal(t.Packet(i), uint16(i))
		}
		c.trains.Queue(t.Route.PutTrain(c.trains.Headers(), len(t.Bytes)), t.Bytes, t.Stride)
	}
	return c.trains.Flush()
}

// sendFrames hands over as many packets as that link has room for.
func (c *coupler) sendFrames() bool {
	passed, trains := 0, c.batch.Trains()
	for i := range trains {
		t := &trains[i]
		for at := max(c.framed-passed, 0); at < t.Packets; at++ {
			if !c.frames.makeRoom() {
				return false
			}
			packet := t.Packet(at)
			c.frames.Queue(copy(c.frames.Next(&t.Route, 0), packet[:len(packet)-wire.ICRCLen]))
			c.framed++
			c.framesSent++
		}
		passed += t.Packets
	}
	c.clear()
	return c.frames.Flush()
}

func (c *coupler) clear() {
	c.batch.Clear()
	c.flushed, c.framed = 0, 0
	c.mirrored = false
}

func (c *coupler) Drained() bool {
	return c.framed == 0 && c.waitingSince == 0 && c.frames.Drained() && c.trains.Drained()
}

func (c *coupler) Close() error { return errors.Join(c.frames.Close(), c.trains.Close()) }
