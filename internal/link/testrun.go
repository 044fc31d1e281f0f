package link

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// A Verdict is what an XDP program returns.
type Verdict uint32

// The values of the kernel's enum xdp_action.
const (
	Aborted Verdict = iota // XDP_ABORTED
	Drop                   // XDP_DROP
	Pass                   // XDP_PASS
	Reply                  // XDP_TX
)

// testRunAttr is the start of the BPF_PROG_TEST_RUN member of union bpf_attr,
// on 64-bit machines.
type testRunAttr struct {
	program, verdict uint32
	inSize, outSize  uint32
	in, out          *byte
	_                uint32 // Repetitions. One run alone is never interrupted.
	_                uint32 // The kernel writes the duration here.
}

// TestRun runs one frame, which may exceed a page, through the XDP program with
// the given descriptor. It copies the frame that results to out, unless that is
// empty, and returns its length. It does not allocate.
//
// If out is too short the program has still run, but the error is unix.ENOSPC
// and the verdict is unknown.
func TestRun(program int, frame, out []byte) (Verdict, int, error) {
	attr := testRunAttr{program: uint32(program), in: unsafe.SliceData(frame), inSize: uint32(len(frame))}
	if len(out) > 0 {
		attr.out, attr.outSize = &out[0], uint32(len(out))
	}
	_, _, errno := unix.RawSyscall(unix.SYS_BPF, unix.BPF_PROG_TEST_RUN,
		uintptr(unsafe.Pointer(&attr)), unsafe.Sizeof(attr))
	if errno != 0 {
		return Aborted, 0, errno
	}
	return Verdict(attr.verdict), int(attr.outSize), nil
}
