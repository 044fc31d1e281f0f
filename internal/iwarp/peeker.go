package iwarp

import "golang.org/x/sys/unix"

const (
	// An arrival of up to shortArrival bytes is taken to await an answer.
	shortArrival = 1 << 10
	// leftInSocket is as many of the shortest messages as the kernel joins in one buffer.
	leftInSocket = 512
)

// A peeker takes the kernel's bookkeeping out of the way between a short message and its
// answer. The direct stream only peeks at such messages, and drops them from the socket
// later, several at once. Meanwhile the kernel joins each to the last, and frees its
// buffer on the CPU that made it.
type peeker struct {
	lastWasShort bool
	// peeked bytes have been handled, and are still in the socket. Up to mayStay may be at a peek.
	peeked, mayStay int
	// written counts bytes since the last arrival.
	written int
}

func newPeeker(fd int) peeker {
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PEEK_OFF, 0) != nil {
		return peeker{} // before Linux 6.9, each peek starts from the socket's first byte
	}
	return peeker{mayStay: leftInSocket}
}

// prepare returns the flags of the next read.
func (p *peeker) prepare(fd int, direct bool) (flags uintptr) {
	if !direct || !p.lastWasShort {
		p.drop(fd)
		return unix.MSG_DONTWAIT
	}
	if p.peeked > p.mayStay {
		p.drop(fd)
	}
	return unix.MSG_DONTWAIT | unix.MSG_PEEK
}

func (p *peeker) arrived(n int, flags uintptr) {
	p.lastWasShort = n <= shortArrival
	p.written = 0
	if flags&unix.MSG_PEEK != 0 {
		p.peeked += n
	}
}

// wrote leaves nothing unread behind more than a short answer. If the process exits, the
// kernel resets a socket that has input, and discards the output that it has yet to send.
func (p *peeker) wrote(fd, n int) {
	if p.written += n; p.written > shortArrival {
		p.drop(fd)
	}
}

func (p *peeker) drop(fd int) {
	if p.peeked > 0 {
		_, _ = transfer(unix.SYS_RECVFROM, fd, nil, p.peeked, unix.MSG_DONTWAIT|unix.MSG_TRUNC) // they are there
		p.peeked = 0
	}
}
