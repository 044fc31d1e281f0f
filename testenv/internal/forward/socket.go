package forward

import (
	"encoding/binary"
	"errors"
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// A block holds at least one frame of the largest MTU.
	blockSize, blocks = 128 << 10, 256
	// slotOverhead covers the ring's header, the Ethernet header and two VLAN tags.
	slotOverhead = 128
	addressesLen = 12
	vlanLen      = 4
	sendBatch    = 32
	sendBuffer   = 64 << 20
)

// A socket is one packet socket for all ports. Frames arrive in a shared ring, in
// order and with the kernel's time, and leave in batches.
type socket struct {
	fd   int
	ring []byte
	// TPACKET_V3 would pack the ring better, but holds frames back for a millisecond.
	slotSize, slotsPerBlock, next int

	queued    int
	frames    [sendBatch][]byte
	addresses [sendBatch]unix.RawSockaddrLinklayer
	vectors   [sendBatch]unix.Iovec
	messages  [sendBatch]unix.Mmsghdr
	missed    uint64
}

func openSocket(mtu int) (*socket, error) {
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open a packet socket: %w", err)
	}
	s := &socket{fd: fd, slotSize: (mtu + slotOverhead + 63) &^ 63}
	s.slotsPerBlock = blockSize / s.slotSize
	for i := range s.messages {
		s.addresses[i].Family = unix.AF_PACKET
		s.messages[i].Hdr = unix.Msghdr{
			Name: (*byte)(unsafe.Pointer(&s.addresses[i])), Namelen: unix.SizeofSockaddrLinklayer, Iov: &s.vectors[i], Iovlen: 1,
		}
	}
	if err := s.configure(); err != nil {
		return nil, errors.Join(fmt.Errorf("set up the switch's packet socket: %w", err), s.close())
	}
	return s, nil
}

func (s *socket) configure() error {
	err := errors.Join(
		unix.SetsockoptInt(s.fd, unix.SOL_PACKET, unix.PACKET_VERSION, unix.TPACKET_V2),
		unix.SetsockoptInt(s.fd, unix.SOL_PACKET, unix.PACKET_IGNORE_OUTGOING, 1),
		unix.SetsockoptInt(s.fd, unix.SOL_PACKET, unix.PACKET_QDISC_BYPASS, 1),
		unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, sendBuffer),
		unix.SetsockoptTpacketReq(s.fd, unix.SOL_PACKET, unix.PACKET_RX_RING, &unix.TpacketReq{
			Block_size: blockSize, Block_nr: blocks, Frame_size: uint32(s.slotSize), Frame_nr: uint32(s.slotsPerBlock * blocks),
		}),
	)
	if err != nil {
		return err
	}
	if s.ring, err = unix.Mmap(s.fd, 0, blockSize*blocks, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED); err != nil {
		return err
	}
	everything := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
	return unix.Bind(s.fd, &unix.SockaddrLinklayer{Protocol: everything})
}

func (s *socket) close() error {
	var err error
	if s.ring != nil {
		err = unix.Munmap(s.ring)
	}
	return errors.Join(err, unix.Close(s.fd))
}

// receive passes on the frames in the ring, at most once round it. They are
// stamped with the time since the Unix epoch, and valid only during the call.
func (s *socket) receive(handle func(ifindex int32, at time.Duration, frame []byte)) {
	slots := s.slotsPerBlock * blocks
	for range slots {
		slot := s.ring[s.next/s.slotsPerBlock*blockSize+s.next%s.slotsPerBlock*s.slotSize:][:s.slotSize]
		header := (*unix.Tpacket2Hdr)(unsafe.Pointer(&slot[0]))
		status := atomic.LoadUint32(&header.Status)
		if status&unix.TP_STATUS_USER == 0 {
			return
		}
		ifindex := (*unix.RawSockaddrLinklayer)(unsafe.Pointer(&slot[unix.SizeofTpacket2Hdr])).Ifindex
		start, end := int(header.Mac), int(header.Mac)+int(header.Snaplen)
		if status&unix.TP_STATUS_VLAN_VALID != 0 {
			// The kernel has taken the tag out. The slot has padding enough to put it back.
			start -= vlanLen
			copy(slot[start:], slot[start+vlanLen:][:addressesLen])
			binary.BigEndian.PutUint32(slot[start+addressesLen:], uint32(header.Vlan_tpid)<<16|uint32(header.Vlan_tci))
		}
		if header.Snaplen == header.Len {
			handle(ifindex, time.Duration(header.Sec)*time.Second+time.Duration(header.Nsec), slot[start:end])
		} else {
			s.missed++
		}
		atomic.StoreUint32(&header.Status, unix.TP_STATUS_KERNEL)
		s.next = (s.next + 1) % slots
	}
}

// queue copies a frame into the batch, and reports whether there is room for another.
func (s *socket) queue(ifindex int32, frame []byte) bool {
	i := s.queued
	s.queued++
	s.frames[i] = append(s.frames[i][:0], frame...)
	s.addresses[i].Ifindex, s.vectors[i].Base = ifindex, &s.frames[i][0]
	s.vectors[i].SetLen(len(frame))
	return s.queued < sendBatch
}

func (s *socket) flush() {
	for sent := 0; sent < s.queued; {
		n, _, errno := unix.RawSyscall6(unix.SYS_SENDMMSG, uintptr(s.fd), uintptr(unsafe.Pointer(&s.messages[sent])),
			uintptr(s.queued-sent), unix.MSG_DONTWAIT, 0, 0)
		if errno != 0 {
			// The first frame alone is refused: its host is down, or has a full ring.
			n = 1
			s.missed++
		}
		sent += int(n)
	}
	s.queued = 0
}

// countMissed returns how many frames the kernel has dropped on the way in or out.
func (s *socket) countMissed() uint64 {
	// Reading the counts clears them.
	if stats, err := unix.GetsockoptTpacketStats(s.fd, unix.SOL_PACKET, unix.PACKET_STATISTICS); err == nil {
		s.missed += uint64(stats.Drops)
	}
	return s.missed
}
