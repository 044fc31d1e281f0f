package cm

import (
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/mad"
)

// ECE is an offer of enhanced connection establishment: 32 bits of options whose
// meaning a vendor defines. The zero value offers nothing.
type ECE = mad.ECE

// Vendor marks the ECE options that are xroce's extensions. It is a locally
// administered OUI, so no maker of hardware has it.
const Vendor = mad.Vendor

type optional[T any] struct {
	value T
	set   bool
}

func (o optional[T]) or(fallback T) T {
	if o.set {
		return o.value
	}
	return fallback
}

type options struct {
	reuse, v6Only            bool
	trafficClass, ackTimeout optional[uint8]
	ece                      optional[ECE]
}

func (id *ID) setOption(name string, set func(), states ...state) error {
	id.mu.Lock()
	defer id.mu.Unlock()
	if err := id.expect("set "+name+" on", states...); err != nil {
		return err
	}
	set()
	return nil
}

// unsettled are the states in which the terms of a connection can still change.
var unsettled = []state{idle, bound, resolving, addrResolved, routeResolved, requested}

// SetReuseAddr lets IDs of one user that all set it share a port, as long as none
// listens. Call it before Bind. A port is free as soon as its ID closes in any case.
func (id *ID) SetReuseAddr(on bool) error {
	return id.setOption("address reuse", func() { id.options.reuse = on }, idle)
}

// SetV6Only keeps IPv4 peers from an ID that is then bound to [::].
func (id *ID) SetV6Only(on bool) error {
	return id.setOption("IPv6 only", func() { id.options.v6Only = on }, idle)
}

// SetTOS sets the traffic class of the connection's packets. Without it, the
// passive end uses the active end's.
func (id *ID) SetTOS(tos uint8) error {
	return id.setOption("the ToS", func() { id.options.trafficClass = optional[uint8]{tos, true} }, unsettled...)
}

// SetACKTimeout sets the QP's ACK timeout to 4.096 µs times 2 to this power.
// Without it, the passive end uses the active end's, which defaults to 16 (268 ms).
func (id *ID) SetACKTimeout(code uint8) error {
	if code > 31 {
		return fail(unix.EINVAL, "ACK timeout %d is not a code from 0 to 31", code)
	}
	return id.setOption("the ACK timeout", func() { id.options.ackTimeout = optional[uint8]{code, true} }, unsettled...)
}

// SetECE replaces what Connect or Accept offers. By default an ID with a QP offers
// that QP's extensions, and one without offers nothing.
func (id *ID) SetECE(ece ECE) error {
	if ece.Vendor >= 1<<24 {
		return fail(unix.EINVAL, "ECE vendor %#x has more than 24 bits", ece.Vendor)
	}
	return id.setOption("ECE", func() { id.options.ece = optional[ECE]{ece, true} }, unsettled...)
}

// RemoteECE returns what the peer has offered.
func (id *ID) RemoteECE() ECE {
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.theirs.ECE
}
