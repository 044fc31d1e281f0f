package responder

import (
	"github.com/xroce/xroce/internal/bpfvm"
	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/maps"
)

const (
	ticketSize = len(maps.Ticket{})
	// localRoom is arbitrary, since no frame waits.
	localRoom = 64
)

// A localLink has no system call to share among frames, so it handles each as it is queued.
type localLink struct {
	machine *bpfvm.Machine
	// buffer starts with the ticket, which never changes.
	buffer [ticketSize + link.MaxFrame]byte
}

// Local returns a link from the context to the device's own addresses.
func (c *Context) Local() link.Link {
	l := &localLink{machine: c.device.machine}
	ticket := maps.NewTicket(c.slot, c.secret)
	copy(l.buffer[:], ticket[:])
	return l
}

func (l *localLink) Room() int     { return localRoom }
func (l *localLink) Frame() []byte { return l.buffer[ticketSize:] }
func (l *localLink) Flush() bool   { return true }
func (l *localLink) Drained() bool { return true }
func (l *localLink) Close() error  { return nil }

// Queue handles the frame, and any answer to it. A run that fails is a lost frame.
func (l *localLink) Queue(n int) {
	verdict, n, err := l.machine.Run(bpf_xroce_local, l.buffer[:ticketSize+n], l.Frame())
	if err == nil && link.Verdict(verdict) == link.Reply {
		_, _, _ = l.machine.Run(bpf_xroce_local, l.buffer[:ticketSize+n], nil)
	}
}
