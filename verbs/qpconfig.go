package verbs

import (
	"cmp"
	"net/netip"

	"github.com/xroce/xroce/internal/rdma"
)

// QPType is a QP's transport service.
type QPType uint8

const (
	// RC is a reliable connection, with every operation.
	RC = QPType(rdma.RC)
	// UC is a connection with SEND and WRITE, where a lost packet loses its message.
	UC = QPType(rdma.UC)
	// UD sends and receives single packets, to and from anyone.
	UD = QPType(rdma.UD)
	// XRCInitiator is the sending half of a reliable connection that can reach
	// many SRQs.
	XRCInitiator = QPType(rdma.XRCInitiator)
	// XRCTarget is the receiving half.
	XRCTarget = QPType(rdma.XRCTarget)
)

func (t QPType) String() string { return rdma.QPType(t).String() }

const (
	defaultDepth   = 128
	defaultBuffers = 4
	defaultInline  = 64
)

// QPConfig describes a QP. What its type has no use for is ignored.
type QPConfig struct {
	Type           QPType
	SendCQ, RecvCQ *CQ
	// SRQ, if set, takes the place of the QP's own receive queue.
	SRQ *SRQ
	// Domain is for an XRCTarget.
	Domain *XRCDomain
	// SendDepth and RecvDepth default to 128, MaxBuffers to 4 and MaxInline to 64.
	SendDepth, RecvDepth, MaxBuffers, MaxInline int
	// Local is the address for Endpoint and Connect. It defaults to the device's first.
	Local netip.Addr
	// Standard offers the peer no Extensions, by any means.
	Standard bool
	// Paths is how many source ports to spray over, given Selective. 0 is the interface's default.
	Paths int
	// QKey is for Init and Activate on a UD QP.
	QKey QKey
}

// normalize fills in defaults, and drops what the type has no use for.
func (c *QPConfig) normalize(limits *Limits) error {
	if c.Type > XRCTarget {
		return rdma.Errorf(ErrInvalid, "there is no QP type %d", c.Type)
	}
	c.SendDepth, c.RecvDepth = cmp.Or(c.SendDepth, defaultDepth), cmp.Or(c.RecvDepth, defaultDepth)
	c.MaxBuffers, c.MaxInline = cmp.Or(c.MaxBuffers, defaultBuffers), cmp.Or(c.MaxInline, defaultInline)
	c.Local = c.Local.Unmap().WithZone("")
	kind := rdma.QPType(c.Type)
	if !kind.Sends() {
		c.SendCQ, c.SendDepth = nil, 0
	}
	if !kind.Receives() {
		c.RecvCQ, c.SRQ = nil, nil
	}
	if !kind.Receives() || c.SRQ != nil {
		c.RecvDepth = 0
	}
	if c.Type != XRCTarget {
		c.Domain = nil
	}
	return cmp.Or(
		within("a send depth", c.SendDepth, "MaxQueueDepth", limits.MaxQueueDepth),
		within("a receive depth", c.RecvDepth, "MaxQueueDepth", limits.MaxQueueDepth),
		within("a buffer count", c.MaxBuffers, "MaxBuffers", limits.MaxBuffers),
		within("a number of paths", c.Paths, "MaxPaths", MaxPaths),
		within("an inline size", c.MaxInline, "MaxInline", limits.MaxInline),
	)
}

// check runs under the lock.
func (c *QPConfig) check(d *Device) error {
	kind := rdma.QPType(c.Type)
	switch {
	case d.provider.Removed():
		return rdma.ErrRemoved
	case c.Type == XRCTarget && c.Domain == nil:
		return rdma.Errorf(ErrInvalid, "an XRC target needs a Domain")
	case c.Type == XRCTarget:
		return c.Domain.check(d)
	case c.SRQ != nil && (c.SRQ.dev != d || c.SRQ.closed || c.SRQ.domain != nil):
		return rdma.Errorf(ErrInvalid, "the SRQ must be an open one of this device, and not an XRC SRQ")
	case kind.Receives():
		return cmp.Or(c.SendCQ.check(d, "SendCQ"), c.RecvCQ.check(d, "RecvCQ"))
	default:
		return c.SendCQ.check(d, "SendCQ")
	}
}

func (cq *CQ) check(d *Device, role string) error {
	if cq == nil || cq.dev != d || cq.closed {
		return rdma.Errorf(ErrInvalid, "%s must be an open CQ of this device", role)
	}
	return nil
}
