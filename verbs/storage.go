package verbs

// storage holds a QP's work requests. It is most of a QP's memory, so a closed QP
// leaves it to the next of the same shape, and connections that come and go do not
// keep the collector running.
type storage struct {
	shape    shape
	sends    []send
	receives []receive
}

type shape struct{ sends, receives, buffers, inline int }

// A device keeps so many, of queues that are no deeper than this.
const maxSpareStorage, maxSpareDepth = 32, 512

func (d *Device) newStorage(shape shape) *storage {
	select {
	case s := <-d.spareStorage:
		if s.shape == shape {
			return s
		}
	default:
	}
	s := &storage{shape: shape, sends: make([]send, shape.sends), receives: newReceives(shape.receives, shape.buffers)}
	buffers, inline := make([]Buffer, shape.sends*shape.buffers), make([]byte, shape.sends*shape.inline)
	for i := range s.sends {
		s.sends[i].buffers = buffers[i*shape.buffers:][:0:shape.buffers]
		s.sends[i].inline = inline[i*shape.inline:][:0:shape.inline]
	}
	return s
}

func newReceives(count, maxBuffers int) []receive {
	receives, buffers := make([]receive, count), make([]Buffer, count*maxBuffers)
	for i := range receives {
		receives[i].buffers = buffers[i*maxBuffers:][:0:maxBuffers]
	}
	return receives
}

// releaseStorage is for a QP that has been reset for the last time.
func (qp *QP) releaseStorage() {
	if shape := qp.storage.shape; max(shape.sends, shape.receives) <= maxSpareDepth {
		select {
		case qp.dev.spareStorage <- qp.storage:
		default:
		}
	}
	qp.storage, qp.sends, qp.recv = nil, nil, nil
}
