package verbs

import (
	"github.com/xroce/xroce/internal/roce/requester"
	"github.com/xroce/xroce/maps"
)

// WindowType says how a Window is bound and who may use it.
type WindowType uint8

const (
	// Type1 windows serve any QP of the PD and can be bound again at will. A bind
	// of length 0 revokes one.
	Type1 WindowType = 1
	// Type2 windows serve only the QP that bound them, and must be invalidated,
	// by either end, before they are bound again.
	Type2 WindowType = 2
)

// Window lends part of an MR to a peer, under a key that is cheap to revoke.
type Window struct {
	kind   WindowType
	grant  grant
	parent *MR
	qp     *QP // of a bound type 2 window
	closed bool
}

// Binding is what a Bind work request does.
type Binding struct {
	Window *Window
	// Key is the window's key from then on. Only its low 8 bits are the caller's
	// to choose; see Window.NextKey.
	Key Key
	MR  *MR
	// Addr and Len are a range of the MR.
	Addr, Len uint64
	// Access holds remote rights and, for type 2, ZeroBased.
	Access Access
}

const keyTag Key = 0xff

// NewWindow returns a window that is not bound.
func (pd *PD) NewWindow(kind WindowType) (*Window, error) {
	if kind != Type1 && kind != Type2 {
		return nil, errorf(ErrInvalid, "there is no window type %d", kind)
	}
	d := pd.dev
	if err := d.enterOpen(&pd.closed); err != nil {
		return nil, err
	}
	defer d.mu.Unlock()
	w := &Window{kind: kind}
	w.grant = grant{pd: pd, window: w}
	if err := d.newKey(&w.grant); err != nil {
		return nil, err
	}
	pd.users++
	return w, nil
}

// Region returns the window's key and, if it is bound, its range.
func (w *Window) Region() Region {
	d := w.grant.pd.dev
	d.mu.Lock()
	defer d.mu.Unlock()
	return w.grant.region()
}

// NextKey returns an unpredictable key for the next Bind, other than the present one.
func (w *Window) NextKey() Key { return w.Region().Key ^ Key(1+random()%uint32(keyTag)) }

// Close destroys the window. Once it returns, no packet uses its key.
func (w *Window) Close() error {
	d := w.grant.pd.dev
	if d.enterOpen(&w.closed) != nil {
		return nil
	}
	defer d.leave()
	w.revoke()
	d.keys.remove(maps.KeyIndex(w.grant.key))
	w.grant.pd.users--
	w.closed = true
	return nil
}

func (w *Window) revoke() {
	w.grant.pd.dev.revoke(&w.grant)
	w.unbind()
}

// unbind follows the key's revocation, here or by XDP.
func (w *Window) unbind() {
	if w.parent != nil {
		w.parent.windows--
	}
	if w.qp != nil {
		w.qp.windows--
	}
	w.parent, w.qp, w.grant.live, w.grant.memory.Bytes = nil, nil, false, nil
}

// doLocalWork runs a Bind or an Invalidate, in its place in the send queue.
func (qp *QP) doLocalWork(slot requester.Slot) {
	s, status := &qp.sends[slot], Success
	if s.op == Bind && !qp.bind(&qp.bindings[slot]) {
		status = ErrBind
	} else if s.op == Invalidate && !qp.invalidate(s.remote.Key) {
		status = ErrLocalOperation
	}
	// Revoking drains the inbox, which may have stopped the QP.
	if !qp.sending() {
		return
	}
	if status != Success {
		qp.failSend(slot, status)
		return
	}
	qp.requester.LocalDone()
}

func (qp *QP) bind(b *Binding) bool {
	d, w := qp.dev, b.Window
	if w.grant.pd != qp.pd || w.closed {
		return false
	}
	if w.kind == Type2 && w.grant.live {
		d.drain(d.now()) // the peer may just have invalidated it
	}
	if w.kind == Type2 && (w.grant.live || b.Len == 0) || w.kind == Type1 && b.Access&ZeroBased != 0 {
		return false
	}
	if b.Len > 0 && !b.allowed(qp.pd) {
		return false
	}

	w.revoke()
	g := &w.grant
	g.key = g.key&^keyTag | b.Key&keyTag
	if b.Len == 0 {
		return true
	}
	parent := &b.MR.grant
	offset := b.Addr - parent.iova
	g.access, g.iova, g.memory = b.Access&^LocalWrite|parent.access&OnDemand, b.Addr, parent.memory.Slice(offset, b.Len)
	g.inDevice, g.base = parent.inDevice, parent.base+maps.Address(offset)
	if b.Access&ZeroBased != 0 {
		g.iova = 0
	}
	w.parent = b.MR
	w.parent.windows++
	if w.kind == Type2 {
		w.qp = qp
		qp.windows++
	}
	d.publish(g)
	return true
}

// allowed reports whether the MR may lend what the binding asks for.
func (b *Binding) allowed(pd *PD) bool {
	if b.MR == nil || b.MR.grant.pd != pd || b.MR.closed || b.Access&^(remoteAccess|LocalWrite|ZeroBased) != 0 {
		return false
	}
	need := BindWindows | b.Access&RemoteFlushPersistent
	if b.Access&(RemoteWrite|RemoteAtomic) != 0 {
		need |= LocalWrite
	}
	return b.MR.grant.access&need == need && b.MR.grant.covers(b.Addr, b.Len)
}

func (qp *QP) invalidate(key Key) bool {
	g := qp.dev.keys.entries[maps.KeyIndex(key)]
	if g == nil || g.key != key || g.pd != qp.pd || g.window == nil || g.window.kind != Type2 {
		return false
	}
	g.window.revoke()
	return true
}

// revokeWindows frees the type 2 windows that the QP has bound.
func (qp *QP) revokeWindows() {
	if qp.windows == 0 {
		return
	}
	for g := range qp.dev.keys.all {
		if g.window != nil && g.window.qp == qp {
			g.window.revoke()
		}
	}
}
