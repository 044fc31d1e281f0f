package rdma

// WindowType says how a Window is bound and who may use it.
type WindowType uint8

// The types.
const (
	Type1 WindowType = 1
	Type2 WindowType = 2
)

// Window is a memory window (IBA 10.6.7.2).
type Window struct {
	Grant
	kind   WindowType
	parent *Grant
	qp     *QP // of a bound type 2 window
}

// Parent returns the MR of a bound window.
func (w *Window) Parent() *Grant { return w.parent }

// QP returns the only QP that may use a bound type 2 window, and otherwise nil.
func (w *Window) QP() *QP { return w.qp }

// Binding is what a Bind work request does.
type Binding struct {
	Window    *Window
	Key       Key
	MR        *Grant
	Addr, Len uint64
	Access    Access
}

// AddWindow makes w a window that is not bound.
func (k *Keys) AddWindow(w *Window, pd DomainID, kind WindowType) error {
	w.kind = kind
	w.PD = pd
	w.window = w
	return k.add(&w.Grant)
}

// RemoveWindow ends a window. Once it returns, no packet uses its key.
func (k *Keys) RemoveWindow(w *Window) {
	k.revokeWindow(w)
	k.table.Remove(w.key.Index())
}

func (k *Keys) revokeWindow(w *Window) {
	k.revoke(&w.Grant)
	w.unbind()
}

// unbind follows the key's revocation.
func (w *Window) unbind() {
	if w.parent != nil {
		w.parent.windows--
	}
	if w.qp != nil {
		w.qp.windows--
	}
	w.parent, w.qp = nil, nil
	w.live = false
	w.Memory.Bytes = nil
}

// Bind runs a Bind work request of the QP, and reports whether it was valid.
func (k *Keys) Bind(qp *QP, b *Binding) bool {
	w := b.Window
	if !k.holds(&w.Grant) || w.PD != qp.PD {
		return false
	}
	if w.kind == Type2 && w.live {
		k.checker.Settle()
	}
	if w.kind == Type2 && (w.live || b.Len == 0) || w.kind == Type1 && b.Access&ZeroBased != 0 {
		return false
	}
	if b.Len > 0 && !k.mayLend(b, qp.PD) {
		return false
	}

	k.revokeWindow(w)
	w.key = w.key&^KeyTag | b.Key&KeyTag
	if b.Len == 0 {
		return true
	}
	offset := b.Addr - b.MR.IOVA
	w.Scope = Scope{PD: w.PD, Access: b.Access&^LocalWrite | b.MR.Access&OnDemand, IOVA: b.Addr, Memory: b.MR.Memory.Slice(offset, b.Len)}
	if b.MR.Base != 0 {
		w.Base = b.MR.Base + DeviceAddress(offset)
	}
	if b.Access&ZeroBased != 0 {
		w.IOVA = 0
	}
	w.parent = b.MR
	w.parent.windows++
	if w.kind == Type2 {
		w.qp = qp
		qp.windows++
	}
	k.publish(&w.Grant)
	return true
}

// holds reports whether the grant is open, and of this device.
func (k *Keys) holds(g *Grant) bool { return k.table.At(g.key.Index()) == g }

// mayLend reports whether the MR may lend what the binding asks for.
func (k *Keys) mayLend(b *Binding, pd DomainID) bool {
	if b.MR == nil || !k.holds(b.MR) || b.MR.PD != pd || b.Access&^(RemoteAccess|LocalWrite|ZeroBased) != 0 {
		return false
	}
	need := BindWindows | b.Access&RemoteFlushPersistent
	if b.Access&(RemoteWrite|RemoteAtomic) != 0 {
		need |= LocalWrite
	}
	return b.MR.Access&need == need && b.MR.Covers(b.Addr, b.Len)
}

// Invalidate runs an Invalidate work request of the QP, and reports whether it was
// valid. A bound window is only its own QP's to invalidate.
func (k *Keys) Invalidate(qp *QP, key Key) bool {
	g := k.table.At(key.Index())
	if g == nil || g.key != key || g.PD != qp.PD || g.window == nil || g.window.kind != Type2 {
		return false
	}
	if owner := g.window.qp; owner != nil && owner != qp {
		return false
	}
	k.revokeWindow(g.window)
	return true
}

// Invalidated follows a peer's invalidation, which the checker has already made.
func (k *Keys) Invalidated(key Key) {
	if g := k.table.At(key.Index()); g != nil && g.window != nil {
		g.window.unbind()
	}
}

// RevokeWindows frees the type 2 windows that the QP has bound.
func (k *Keys) RevokeWindows(qp *QP) {
	if qp.windows == 0 {
		return
	}
	for g := range k.table.All {
		if g.window != nil && g.window.qp == qp {
			k.revokeWindow(g.window)
		}
	}
}
