package maps

import (
	"os"
	"sync/atomic"
	"unsafe"

	"github.com/xroce/xroce/bpf"
)

// Inbox reads the ring from XDP in place. It is not safe for concurrent use.
type Inbox struct {
	shared *bpf.XDPInbox
	next   uint64
}

const (
	recordSize = uint64(unsafe.Sizeof(Record{}))
	entryAlign = uint64(bpf.XDPLimitENTRY_ALIGN)
)

// End returns the position after the newest entry, to give to Next.
func (in *Inbox) End() uint64 {
	end := atomic.LoadUint64(&in.shared.Published)
	in.next = max(in.next, atomic.LoadUint64(&in.shared.Start))
	return end
}

// Empty reports whether every entry has been read.
func (in *Inbox) Empty() bool { return in.next >= atomic.LoadUint64(&in.shared.Published) }

// Next returns the oldest unread entry before end, or nil. Record and payload
// are valid until Release.
func (in *Inbox) Next(end uint64) (*Record, []byte) {
	if in.next >= end {
		return nil, nil
	}
	entry := in.shared.Ring[in.next%uint64(InboxSize):]
	record := (*Record)(unsafe.Pointer(&entry[0]))
	size := recordSize + uint64(record.PayloadLength)
	in.next += (size + entryAlign - 1) &^ (entryAlign - 1)
	return record, entry[recordSize:size]
}

// Locate returns what follows a record that has FlagInTrain.
func Locate(payload []byte) InTrain { return *(*InTrain)(unsafe.Pointer(&payload[0])) }

// Bytes returns the whole inbox, for a responder in this process.
func (in *Inbox) Bytes() []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(in.shared)), unsafe.Sizeof(*in.shared))
}

// Release gives the space of all entries read so far back to XDP.
func (in *Inbox) Release() { atomic.StoreUint64(&in.shared.Released, in.next) }

// Wake returns which records would ring the doorbell.
func (in *Inbox) Wake() uint32 { return atomic.LoadUint32(&in.shared.Wake) }

// SetWake says which records should ring the doorbell, and reports whether that is a
// change. It holds for every record that Empty does not see afterwards, until XDP
// clears it as it rings.
func (in *Inbox) SetWake(reasons uint32) (changed bool) {
	if in.Wake() == reasons {
		return false
	}
	atomic.StoreUint32(&in.shared.Wake, reasons)
	return true
}

// AcknowledgeReceives has the responder leave the ACK of each receive to the library.
func (in *Inbox) AcknowledgeReceives() { atomic.StoreUint32(&in.shared.LibraryAcks, 1) }

// Doorbell is a BPF ring buffer, by which XDP wakes a thread that waits for the inbox.
type Doorbell struct {
	consumer, producer *atomic.Uint64
	file               *os.File
}

// FD returns a descriptor that epoll reports once the doorbell has rung.
func (d *Doorbell) FD() int { return int(d.file.Fd()) }

// Answer forgets that it has rung.
func (d *Doorbell) Answer() { d.consumer.Store(d.producer.Load()) }
