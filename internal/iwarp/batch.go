package iwarp

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/rdma/memory"
)

const (
	// batchSize fills two of TCP's largest segments. Twice that is at times faster, but at
	// others outruns BBR's pacer, whose timers then halve the rate.
	batchSize = 128 << 10
	// maxPieces is IOV_MAX.
	maxPieces = 1024
)

// A batch is the FPDUs of one system call. Headers and short payloads are copied to the
// stage, and long payloads stay in their MRs. A device has one, which is empty whenever
// the lock is free.
type batch struct {
	stage  []byte
	staged memory.Span
	// pieces are in order, and stage[listed:] comes after them.
	pieces []memory.Span
	listed int
	// inPlace counts the bytes that are not on the stage.
	inPlace int
	vector  []unix.Iovec
}

func newBatch() batch {
	stage := make([]byte, bufferSize)
	return batch{
		stage: stage[:0], staged: memory.Untracked(stage).Span(),
		pieces: make([]memory.Span, 0, maxPieces), vector: make([]unix.Iovec, maxPieces),
	}
}

func (b *batch) size() int { return len(b.stage) + b.inPlace }

// full reports whether another FPDU might not fit.
func (b *batch) full() bool {
	return b.size() >= batchSize || len(b.pieces)+rdma.MaxBuffers+2 > maxPieces
}

// extend returns the next n bytes of the stage, to fill.
func (b *batch) extend(n int) []byte {
	b.stage = b.stage[:len(b.stage)+n]
	return b.stage[len(b.stage)-n:]
}

// add puts memory after what is on the stage so far.
func (b *batch) add(spans []memory.Span) {
	if len(b.stage) > b.listed {
		b.pieces = append(b.pieces, b.staged.Slice(uint64(b.listed), uint64(len(b.stage)-b.listed)))
		b.listed = len(b.stage)
	}
	for _, span := range spans {
		b.pieces = append(b.pieces, span)
		b.inPlace += len(span.Bytes)
	}
}

// send returns how many bytes the socket took.
func (b *batch) send(fd int, flags uintptr) (int, unix.Errno) {
	b.add(nil)
	if len(b.pieces) == 1 {
		return send(fd, b.stage, flags)
	}
	for i, piece := range b.pieces {
		b.vector[i] = unix.Iovec{Base: &piece.Bytes[0], Len: uint64(len(piece.Bytes))}
	}
	message := unix.Msghdr{Iov: &b.vector[0], Iovlen: uint64(len(b.pieces))}
	n, _, errno := unix.RawSyscall(unix.SYS_SENDMSG, uintptr(fd), uintptr(unsafe.Pointer(&message)), flags|sendFlags)
	return sent(int(n), errno)
}

const sendFlags = unix.MSG_DONTWAIT | unix.MSG_NOSIGNAL

func send(fd int, b []byte, flags uintptr) (int, unix.Errno) {
	return sent(transfer(unix.SYS_SENDTO, fd, unsafe.Pointer(&b[0]), len(b), flags|sendFlags))
}

func sent(n int, errno unix.Errno) (int, unix.Errno) {
	switch errno {
	case 0:
		return n, 0
	case unix.EAGAIN, unix.EINTR:
		return 0, 0
	default:
		return 0, errno
	}
}

// appendFrom copies out all but the first bytes, unless an MR has lost its memory.
func (b *batch) appendFrom(dst []byte, skip int) ([]byte, bool) {
	for _, piece := range b.pieces {
		n := len(piece.Bytes) - skip
		if n > 0 {
			dst = dst[:len(dst)+n]
			if !piece.Read(dst[len(dst)-n:], uint64(skip)) {
				return dst, false
			}
		}
		skip = max(-n, 0)
	}
	return dst, true
}

func (b *batch) reset() {
	clear(b.vector[:len(b.pieces)])
	clear(b.pieces)
	b.stage, b.pieces = b.stage[:0], b.pieces[:0]
	b.listed, b.inPlace = 0, 0
}
