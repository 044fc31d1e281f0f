package maps

import (
	"fmt"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/xroce/xroce/bpf"
	"github.com/xroce/xroce/internal/rdma"
)

// A Stall is why a requester's retries are in vain. Some come with a number, the detail.
type Stall uint8

// The stalls.
const (
	// StallUnanswered is all that is known at first.
	StallUnanswered Stall = iota
	// StallNoHost and StallNoQP differ in whether the peer's connection manager answers. The
	// second has the length of the payload, if it is not known whether that gets through.
	StallNoHost
	StallNoQP
	// StallPSN has the PSN that the peer expects.
	StallPSN
	// StallMTU has the length of the payload that does not get through.
	StallMTU
	// StallIgnored is for a peer that answers, and yet does not take a short request.
	StallIgnored
)

// ProbeAge is how far back the PSN of a stalled requester's probe is. That makes it a duplicate to
// a peer that expects the right PSN or an earlier one, and to one that has executed all that was sent.
const ProbeAge = 1<<23 - 1<<16

// SetStall says why the QP's retries are in vain.
func (q *QP) SetStall(stall Stall, detail uint32) {
	q.StallDetail = detail
	q.Report.Stall = uint8(stall)
}

// A Failure is what ails a QP.
type Failure bpf.XDPQpFailure

// Trouble returns what the QP's report says now. peer is the zero Addr if there is none.
func (q *QP) Trouble(peer netip.Addr) *Failure {
	r := &q.Report
	f := &Failure{
		Peer: peer.As16(), PeerQpn: q.PeerQpn, UnackedPsn: r.UnackedPsn, Detail: q.StallDetail,
		Type: r.Type, Status: r.FailedStatus, Fault: r.FailedFault, Stall: r.Stall,
	}
	if f.Fault != FaultNone {
		f.Detail = r.FailedKey
	}
	return f
}

// KeepFailure stores a failure, which stays until the record's next.
func (q *QP) KeepFailure(f *Failure, at time.Time) {
	q.Failure = bpf.XDPQpFailure(*f)
	atomic.StoreUint64(&q.Failure.At, uint64(at.UnixNano()))
}

// LastFailure returns a copy of what KeepFailure stored, or nil.
func (q *QP) LastFailure() *Failure {
	if atomic.LoadUint64(&q.Failure.At) == 0 {
		return nil
	}
	return new(Failure(q.Failure))
}

// PeerAddr returns the zero Addr if the QP had no peer.
func (f *Failure) PeerAddr() netip.Addr {
	if f.Peer == [16]byte{} {
		return netip.Addr{}
	}
	return netip.AddrFrom16(f.Peer).Unmap()
}

// Describe says in words why a QP stopped, unless that was for a fault of its responder.
func (f *Failure) Describe() string {
	switch status := rdma.Status(f.Status); {
	case status == rdma.ErrRetryExceeded:
		return "retries exceeded: " + f.DescribeStall()
	case status != rdma.Success:
		return status.Error()
	case f.At != 0:
		return "the QP lost its device, its CQ or its memory; its program had an event that says which"
	}
	return "the program or a disconnection put the QP in the error state"
}

// DescribeStall names the cause of a stall, and its remedy.
func (f *Failure) DescribeStall() string {
	peer := f.PeerAddr()
	switch Stall(f.Stall) {
	case StallNoHost:
		return fmt.Sprintf("no answer from %s, not even from its connection manager: the host is down or cut off, or it has no such manager and no QP %#06x; try `xroce ping %[1]s`",
			peer, f.PeerQpn)
	case StallNoQP:
		text := fmt.Sprintf("%s is up, but nothing comes from its QP %#06x: a QP number is wrong at one end, or that QP is gone or not ready",
			peer, f.PeerQpn)
		if f.Detail != 0 {
			text += fmt.Sprintf(", or the path does not carry %d bytes of payload, which takes ICMP to find out", f.Detail)
		}
		return text
	case StallPSN:
		distance, relation := rdma.PSN(f.UnackedPsn).Sub(rdma.PSN(f.Detail)), "ahead, and the peer sees a gap"
		if distance < 0 {
			distance, relation = -distance, "behind, and the peer sees duplicates"
		}
		return fmt.Sprintf("wrong PSN: the peer expects %d, but this QP sends %d, which is %d %s; give both ends the same starting PSN",
			f.Detail, f.UnackedPsn, distance, relation)
	case StallMTU:
		return fmt.Sprintf("short packets get to %s and back, but not those with %d bytes of payload: a link on the path has too small an MTU; `xroce ping %[1]s` finds the path MTU that fits",
			peer, f.Detail)
	case StallIgnored:
		return fmt.Sprintf("%s answers, but the request with PSN %d or its response is lost; look at the counters of drops at both ends", peer, f.UnackedPsn)
	default:
		return fmt.Sprintf("no answer from QP %#06x of %s; `xroce ping %[2]s` says whether the host is there", f.PeerQpn, peer)
	}
}
