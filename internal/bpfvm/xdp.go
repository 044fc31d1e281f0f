package bpfvm

import (
	"fmt"

	"golang.org/x/sys/unix"
)

const (
	// MaxFrame is the longest frame. However long, it is in one piece.
	MaxFrame = 64 << 10
	minFrame = 14
	// The kernel keeps a struct xdp_frame at the start of XDP_PACKET_HEADROOM.
	headroom         = 256
	reservedHeadroom = 40
)

// Run runs an XDP program on a copy of a frame, as BPF_PROG_TEST_RUN would. It copies
// the frame that results to out, as far as it fits, and returns the verdict and
// that frame's length. Unless it fails, it does not allocate.
func (m *Machine) Run(program Func, frame, out []byte) (verdict uint32, length int, err error) {
	if len(frame) < minFrame || len(frame) > MaxFrame {
		return 0, 0, fmt.Errorf("a frame has from %d to %d bytes, not %d", minFrame, MaxFrame, len(frame))
	}
	c := m.acquire()
	defer c.running.Unlock()
	buffer := c.memory.frame[headroom:]
	c.Data = addressOf(buffer)
	c.DataEnd = c.Data + uint64(copy(buffer, frame))
	verdict = uint32(program(c, c.stackTop(), c.Context, 0, 0, 0, 0))
	copy(out, c.frame())
	return verdict, len(c.frame()), nil
}

func (c *CPU) frame() []byte { return bytesAt(c.Data, uint32(c.DataEnd-c.Data)) }

// XdpGetBuffLen is bpf_xdp_get_buff_len.
func (c *CPU) XdpGetBuffLen() uint64 { return c.DataEnd - c.Data }

// XdpAdjustHead is bpf_xdp_adjust_head.
func (c *CPU) XdpAdjustHead(_, delta uint64) uint64 {
	data := c.Data + uint64(int32(delta))
	if data < addressOf(c.memory.frame[reservedHeadroom:]) || data > c.DataEnd-minFrame {
		return failure(unix.EINVAL)
	}
	c.Data = data
	return 0
}

// XdpAdjustTail is bpf_xdp_adjust_tail.
func (c *CPU) XdpAdjustTail(_, delta uint64) uint64 {
	end := c.DataEnd + uint64(int32(delta))
	if end > addressOf(c.memory.frame[:])+uint64(len(c.memory.frame)) || end < c.Data+minFrame {
		return failure(unix.EINVAL)
	}
	if end > c.DataEnd {
		clear(bytesAt(c.DataEnd, uint32(delta)))
	}
	c.DataEnd = end
	return 0
}

// XdpLoadBytes is bpf_xdp_load_bytes.
func (c *CPU) XdpLoadBytes(_, offset, to, length uint64) uint64 {
	span, result := c.span(uint32(offset), uint32(length))
	copy(bytesAt(to, uint32(length)), span)
	return result
}

// XdpStoreBytes is bpf_xdp_store_bytes.
func (c *CPU) XdpStoreBytes(_, offset, from, length uint64) uint64 {
	span, result := c.span(uint32(offset), uint32(length))
	copy(span, bytesAt(from, uint32(length)))
	return result
}

func (c *CPU) span(offset, length uint32) (span []byte, result uint64) {
	const limit = 0xffff
	if offset > limit || length > limit {
		return nil, failure(unix.EFAULT)
	}
	if int(offset+length) > len(c.frame()) {
		return nil, failure(unix.EINVAL)
	}
	return c.frame()[offset:][:length], 0
}
