package udp

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
)

const (
	receiveBatch = 16
	maxDatagram  = 64 << 10
	// A datagram this long is worth a system call. Taking such ones singly keeps them in
	// the cache, and gets each its ACK sooner.
	longDatagram = 16 << 10
)

// receiver reads trains from a socket, and checks their ICRCs.
type receiver struct {
	file   *os.File
	socket socket
	// firstChecked is set if a hook has found the first packet of each datagram intact.
	firstChecked bool

	datagrams []datagram
	messages  [receiveBatch]unix.Mmsghdr
	// batch is how many the next call asks for.
	batch int
	flow  wire.Flow
	train driver.Train
}

type datagram struct {
	bytes   [maxDatagram]byte
	name    name
	control control
	vector  unix.Iovec
}

func newReceiver(file *os.File) *receiver {
	r := &receiver{file: file, socket: socket{fd: int(file.Fd())}, datagrams: make([]datagram, receiveBatch), batch: receiveBatch}
	for i := range r.datagrams {
		r.prepare(i)
	}
	return r
}

func (r *receiver) prepare(i int) {
	d, h := &r.datagrams[i], &r.messages[i].Hdr
	d.vector.Base = &d.bytes[0]
	d.vector.SetLen(len(d.bytes))
	h.Iov = &d.vector
	h.SetIovlen(1)
	h.Name, h.Namelen = &d.name[0], uint32(len(d.name))
	h.Control = &d.control.bytes[0]
	h.SetControllen(len(d.control.bytes))
}

// read hands over a batch of datagrams, and returns their number and whether there may be more.
func (r *receiver) read(to driver.Receiver) (count int, more bool) {
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVMMSG, uintptr(r.socket.fd), uintptr(unsafe.Pointer(&r.messages)), uintptr(r.batch), unix.MSG_DONTWAIT, 0, 0)
	if errno != 0 {
		return 0, false
	}
	more = int(n) == r.batch
	longest := 0
	for i := range int(n) {
		d, length := &r.datagrams[i], int(r.messages[i].Len)
		d.control.length = int(r.messages[i].Hdr.Controllen)
		r.deliver(d, d.bytes[:length], to)
		r.prepare(i)
		longest = max(longest, length)
	}
	r.batch = receiveBatch
	if longest >= longDatagram {
		r.batch = 1
	}
	return int(n), more
}

// deliver hands over each run of packets whose ICRCs are right.
func (r *receiver) deliver(d *datagram, packets []byte, to driver.Receiver) {
	t := &r.train
	source, port := d.name.get()
	*t = driver.Train{Source: source, SourcePort: port, Stride: len(packets), Trailer: wire.ICRCLen}
	d.control.read(t)
	// An IPv6 packet may claim an IPv4-mapped address.
	if !t.Dest.IsValid() || t.Source.Is4() != t.Dest.Is4() {
		to.Corrupt()
		return
	}
	r.flow.Set(t.Source, t.Dest, port)
	start, likely, first := 0, uint16(0), uint16(0)
	for at := 0; at < len(packets); at += t.Stride {
		end := min(at+t.Stride, len(packets))
		id, ok := r.flow.Check(packets[at:end], likely)
		if at == 0 {
			first = id
		}
		// IDs count up through a train, or stay the same.
		if ok && (!r.firstChecked || id == first || id == first+uint16(at/t.Stride)) {
			likely = id + 1
			continue
		}
		likely++
		r.deliverRun(packets[start:at], to)
		to.Corrupt()
		start = end
	}
	r.deliverRun(packets[start:], to)
}

func (r *receiver) deliverRun(packets []byte, to driver.Receiver) {
	if len(packets) > 0 {
		r.train.Bytes = packets
		to.Deliver(&r.train)
	}
}
