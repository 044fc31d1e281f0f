package rdma

import "github.com/xroce/xroce/internal/rdma/memory"

// Refusal is why a peer may not reach some memory.
type Refusal uint8

// The refusals, in the order of their checks.
const (
	Granted Refusal = iota
	UnknownKey
	// ForeignKey is one of another PD, or a window of another QP.
	ForeignKey
	NoRights
	AddressWraps
	OutOfBounds
)

// Reach checks a peer's access through a QP, for a provider that has no KeyChecker's
// copy of the table. The memory is good until the lock is dropped.
func (k *Keys) Reach(qp *QP, at Remote, length uint64, need Access) (memory.Span, Refusal) {
	switch g := k.table.At(at.Key.Index()); {
	case g == nil || !g.live || g.key != at.Key:
		return memory.Span{}, UnknownKey
	case g.PD != qp.PD || g.window != nil && g.window.qp != nil && g.window.qp != qp:
		return memory.Span{}, ForeignKey
	case g.Access&qp.Attr.Access&need != need:
		return memory.Span{}, NoRights
	case length > 0 && at.Addr+length-1 < at.Addr:
		return memory.Span{}, AddressWraps
	case !g.Covers(at.Addr, length):
		return memory.Span{}, OutOfBounds
	default:
		return g.Memory.Slice(at.Addr-g.IOVA, length), Granted
	}
}

// Locate is Gather with no copy: it appends where so many bytes lie. That memory too is
// good until the lock is dropped.
func (k *Keys) Locate(pd DomainID, spans []memory.Span, buffers []Buffer, offset uint32, length int) ([]memory.Span, bool) {
	for i, skip := 0, int(offset); length > 0; i++ {
		b := &buffers[i]
		if skip >= b.Len {
			skip -= b.Len
			continue
		}
		g := k.lookUp(pd, b, 0)
		if g == nil {
			return spans, false
		}
		part := min(length, b.Len-skip)
		spans = append(spans, g.Memory.Slice(b.Addr-g.IOVA+uint64(skip), uint64(part)))
		length -= part
		skip = 0
	}
	return spans, true
}
