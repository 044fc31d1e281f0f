package verbs

import (
	"github.com/xroce/xroce/internal/rdma"
)

// WindowType says how a Window is bound and who may use it.
type WindowType uint8

const (
	// Type1 windows serve any QP of the PD and can be bound again at will. A bind
	// of length 0 revokes one.
	Type1 = WindowType(rdma.Type1)
	// Type2 windows serve only the QP that bound them, and must be invalidated,
	// by either end, before they are bound again.
	Type2 = WindowType(rdma.Type2)
)

// Window lends part of an MR to a peer, under a key that is cheap to revoke.
type Window struct {
	pd     *PD
	window rdma.Window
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

// NewWindow returns a window that is not bound.
func (pd *PD) NewWindow(kind WindowType) (*Window, error) {
	if kind != Type1 && kind != Type2 {
		return nil, rdma.Errorf(ErrInvalid, "there is no window type %d", kind)
	}
	d := pd.dev
	if err := d.enter(&pd.closed); err != nil {
		return nil, err
	}
	defer d.engine.Unlock()
	w := &Window{pd: pd}
	if err := d.keys.AddWindow(&w.window, pd.id, rdma.WindowType(kind)); err != nil {
		return nil, err
	}
	pd.users++
	return w, nil
}

// Region returns the window's key and, if it is bound, its range.
func (w *Window) Region() Region {
	w.pd.dev.engine.Lock()
	defer w.pd.dev.engine.Unlock()
	return regionOf(&w.window.Grant)
}

// NextKey returns an unpredictable key for the next Bind, other than the present one.
func (w *Window) NextKey() Key { return w.Region().Key ^ (1 + Key(rdma.Random())%rdma.KeyTag) }

// Close destroys the window. Once it returns, no packet uses its key.
func (w *Window) Close() error {
	d := w.pd.dev
	if d.enter(&w.closed) != nil {
		return nil
	}
	defer d.engine.Leave()
	d.keys.RemoveWindow(&w.window)
	w.pd.users--
	w.closed = true
	return nil
}

func (b *Binding) common() rdma.Binding {
	common := rdma.Binding{Window: &b.Window.window, Key: b.Key, Addr: b.Addr, Len: b.Len, Access: rdma.Access(b.Access)}
	if b.MR != nil {
		common.MR = &b.MR.grant
	}
	return common
}
