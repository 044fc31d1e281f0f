package link

import (
	"os"

	"github.com/xroce/xroce/bpf/abi"
)

const (
	ticketSize = abi.TICKET_LEN
	// maxReply bounds an answer, which keeps its request's fragments as padding.
	maxReply = MaxFrame
)

type localLink struct {
	batch
	program *os.File
	fd      int
	// reply starts with the ticket, which never changes.
	reply [ticketSize + maxReply]byte
}

// NewLocal returns a link that delivers to the device's own addresses, by
// running each frame, and any answer to it, through the XDP program that
// expects the ticket in front. The link owns program.
func NewLocal(program *os.File, ticket [ticketSize]byte) Link {
	l := &localLink{batch: newBatch(), program: program, fd: int(program.Fd())}
	copy(l.reply[:], ticket[:])
	return l
}

func (l *localLink) Flush() bool {
	for i := range l.count {
		frame := l.frame(i, ticketSize)
		copy(frame, l.reply[:ticketSize])
		// A run that fails is a lost frame, or one whose output was too long to
		// be an answer.
		verdict, n, err := TestRun(l.fd, frame, l.reply[ticketSize:])
		if err == nil && verdict == Reply {
			_, _, _ = TestRun(l.fd, l.reply[:ticketSize+n], nil)
		}
	}
	l.clear()
	return true
}

func (l *localLink) Drained() bool { return true }

func (l *localLink) Close() error { return l.program.Close() }
