package transport_test

import (
	"fmt"
	"math/bits"
	"testing"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
)

// optional returns what the standard's table allows a transition besides what it requires.
func optional(kind verbs.QPType, from, to verbs.State) (mask verbs.AttrMask, legal bool) {
	const (
		keys    = verbs.AttrPKeyIndex | verbs.AttrPort
		paths   = verbs.AttrAltPath | verbs.AttrAccess | verbs.AttrMigration
		retries = verbs.AttrTimeout | verbs.AttrRetries | verbs.AttrRNRRetries | verbs.AttrMaxReads
		drained = paths | verbs.AttrPath | verbs.AttrPKeyIndex
	)
	pick := func(rc, uc, ud verbs.AttrMask) verbs.AttrMask {
		return map[verbs.QPType]verbs.AttrMask{verbs.RC: rc, verbs.UC: uc, verbs.UD: ud}[kind]
	}
	switch [2]verbs.State{from, to} {
	case [2]verbs.State{verbs.Reset, verbs.Init}:
		return 0, true
	case [2]verbs.State{verbs.Init, verbs.Init}:
		return keys | pick(verbs.AttrAccess, verbs.AttrAccess, verbs.AttrQKey), true
	case [2]verbs.State{verbs.Init, verbs.ReadyToReceive}:
		return verbs.AttrPKeyIndex | pick(paths, paths, verbs.AttrQKey)&^verbs.AttrMigration, true
	case [2]verbs.State{verbs.ReadyToReceive, verbs.ReadyToSend}, [2]verbs.State{verbs.ReadyToSend, verbs.ReadyToSend},
		[2]verbs.State{verbs.SendQueueDrain, verbs.ReadyToSend}:
		return verbs.AttrCurrentState | pick(paths|verbs.AttrMinRNRTimer, paths, verbs.AttrQKey), true
	case [2]verbs.State{verbs.ReadyToSend, verbs.SendQueueDrain}:
		return verbs.AttrNotifyDrained, true
	case [2]verbs.State{verbs.SendQueueDrain, verbs.SendQueueDrain}:
		return pick(drained|keys|retries|verbs.AttrMinRNRTimer|verbs.AttrMaxPeerReads, drained, verbs.AttrPKeyIndex|verbs.AttrQKey), true
	case [2]verbs.State{verbs.SendQueueError, verbs.ReadyToSend}:
		return verbs.AttrCurrentState | pick(0, verbs.AttrAccess, verbs.AttrQKey), true
	default:
		return 0, to == verbs.Reset || to == verbs.Error && from != verbs.Reset
	}
}

// enter takes a QP to any state.
func enter(e, peer *rig.End, state verbs.State) {
	e.Move(verbs.Reset)
	e.Raise(min(state, verbs.ReadyToSend), peer)
	switch state {
	case verbs.SendQueueError:
		e.Post(verbs.SendWR{Op: verbs.Send, Local: verbs.Buffer{Len: 1}})
		e.Sent(0, verbs.ErrLocalProtection)
	case verbs.SendQueueDrain, verbs.Error:
		e.Move(state)
	default:
	}
}

// Each transition is tried with the attributes that it requires, and then with
// each single one taken away or added.
func TestAttributeRules(t *testing.T) {
	w := rig.Simulated(t)
	for _, kind := range []verbs.QPType{verbs.RC, verbs.UC, verbs.UD} {
		for from := range verbs.Error + 1 {
			if kind == verbs.RC && from == verbs.SendQueueError {
				continue
			}
			w.Once(t, fmt.Sprint(kind, " in ", from), func(c *rig.Case) {
				a, b := c.NewEnds(kind)
				for to := range verbs.Error + 1 {
					tryTransition(c, a, b, from, to)
				}
			})
		}
	}
}

func tryTransition(c *rig.Case, a, b *rig.End, from, to verbs.State) {
	kind, required := a.Config().Type, verbs.AttrState
	if to == from+1 && to <= verbs.ReadyToSend {
		required = rig.Required[kind][to]
	}
	allowed, legal := optional(kind, from, to)
	attr := c.Attr
	attr.State, attr.CurrentState, attr.Path.Peer, attr.AltPath.Peer = to, from, c.B.IPv4, c.B.IPv6
	for bit := range bits.Len(uint(verbs.AttrPeerQPN)) {
		change := verbs.AttrMask(1) << bit &^ verbs.AttrState
		enter(a, b, from)
		before := rig.Must(a.Query())
		err := a.Modify(attr, required^change)
		switch want := legal && change&^allowed == 0; {
		case want != (err == nil):
			c.Errorf("to %s with %s: %v", to, required^change, err)
		case want:
			a.WantState(to)
		case rig.Must(a.Query()).Attr != before.Attr:
			c.Errorf("a refused move to %s changed the QP", to)
		}
	}
}

func TestAttributeValues(t *testing.T) {
	rig.Simulated(t).Once(t, "out of range", func(c *rig.Case) {
		a, b := c.NewEnds(verbs.RC)
		for _, bad := range []struct {
			name  string
			to    verbs.State
			spoil func(*verbs.Attr)
		}{
			{"port", verbs.Init, func(a *verbs.Attr) { a.Port = 2 }},
			{"P_Key index", verbs.Init, func(a *verbs.Attr) { a.PKeyIndex = len(c.A.Port().PKeys) }},
			{"access", verbs.Init, func(a *verbs.Attr) { a.Access = 1 << 20 }},
			{"MTU", verbs.ReadyToReceive, func(a *verbs.Attr) { a.MTU = 1500 }},
			{"QP number", verbs.ReadyToReceive, func(a *verbs.Attr) { a.PeerQPN = 1 << 24 }},
			{"RNR timer", verbs.ReadyToReceive, func(a *verbs.Attr) { a.MinRNRTimer = 32 }},
			{"no peer", verbs.ReadyToReceive, func(a *verbs.Attr) { a.Path = verbs.Path{} }},
			{"group", verbs.ReadyToReceive, func(a *verbs.Attr) { a.Path.Peer = c.Group() }},
			{"IP versions", verbs.ReadyToReceive, func(a *verbs.Attr) { a.Path.Local = c.A.IPv6 }},
			{"flow label", verbs.ReadyToReceive, func(a *verbs.Attr) { a.Path.FlowLabel = 1 << 20 }},
			{"service level", verbs.ReadyToReceive, func(a *verbs.Attr) { a.Path.ServiceLevel = 16 }},
			{"timeout", verbs.ReadyToSend, func(a *verbs.Attr) { a.Timeout = 32 }},
			{"retries", verbs.ReadyToSend, func(a *verbs.Attr) { a.Retries = 8 }},
			{"READ depth", verbs.ReadyToSend, func(a *verbs.Attr) { a.MaxReads = -1 }},
		} {
			enter(a, b, bad.to-1)
			attr := c.Attr
			attr.State, attr.Path.Peer = bad.to, c.B.IPv4
			bad.spoil(&attr)
			c.Is(bad.name, a.Modify(attr, rig.Required[verbs.RC][bad.to]), verbs.ErrInvalid)
			a.WantState(bad.to - 1)
		}
	})
}

func TestStates(t *testing.T) {
	w := rig.Simulated(t)
	w.Each(t, "on the way up", func(c *rig.Case) {
		a, b := c.NewEnds(verbs.RC)
		_, err := b.PostRecv(verbs.RecvWR{})
		c.Is("a receive in Reset", err, verbs.ErrInvalid)
		b.Raise(verbs.Init, a)
		b.Recv(1, 0, 8)
		a.Raise(verbs.ReadyToSend, b)
		a.Post(send(a, 1, 8))
		b.Quiet()

		b.Raise(verbs.ReadyToReceive, a)
		_, err = b.PostSend(verbs.SendWR{})
		c.Is("a send in RTR", err, verbs.ErrInvalid)
		b.Received(1, verbs.Success)
		c.WantEvents(c.B, b.Event(verbs.EventEstablished))
		a.Sent(1, verbs.Success)
		a.Do(write(a, b, 2, 0, 8))
		c.WantEvents(c.B)
	})
	w.Each(t, "Reset discards work", func(c *rig.Case) {
		a, b := c.Connect(verbs.RC)
		a.Recv(1, 0, 8)
		a.Post(send(a, 2, 8))
		a.Move(verbs.Reset)
		a.Quiet()
		b.Move(verbs.Reset)
		c.Join(a, b)
		clear(a.MR.Bytes())
		move(c, b, a, verbs.Send, 8)
		a.Quiet()
	})
	w.Each(t, "SQD finishes what has begun", func(c *rig.Case) {
		c.Size, c.Attr.MTU = 1<<20, wire.MinMTU
		a, b := c.Connect(verbs.RC)
		a.Post(write(a, b, 1, 8, c.Size-8), write(a, b, 2, 0, 8))
		c.Check(a.Modify(verbs.Attr{State: verbs.SendQueueDrain, NotifyDrained: true}, verbs.AttrState|verbs.AttrNotifyDrained))
		if !rig.Must(a.Query()).Draining {
			c.Error("the QP is not draining")
		}
		c.Is("leaving early", a.Modify(verbs.Attr{State: verbs.ReadyToSend}, verbs.AttrState), verbs.ErrBusy)
		a.Sent(1, verbs.Success)
		c.WantEvents(c.A, a.Event(verbs.EventSendQueueDrained))
		a.Post(verbs.SendWR{ID: 3, Op: verbs.Write})
		a.Quiet()
		c.Untouched(b.Bytes(0, 8))
		b.Do(write(b, a, 4, 8, 8))

		a.Move(verbs.ReadyToSend)
		a.Sent(2, verbs.Success)
		a.Sent(3, verbs.Success)
		c.Holds(b.Bytes(0, 8), 2)
	})
	for _, kind := range []verbs.QPType{verbs.UC, verbs.UD} {
		w.Each(t, "SQErr of "+kind.String(), func(c *rig.Case) {
			a, b := c.Connect(kind)
			b.Recv(1, 0, 100)
			a.Post(verbs.SendWR{ID: 1}, verbs.SendWR{ID: 2, Local: verbs.Buffer{Len: 1}}, verbs.SendWR{ID: 3})
			a.Sent(1, verbs.Success)
			a.Sent(2, verbs.ErrLocalProtection)
			a.Sent(3, verbs.ErrFlushed)
			a.Post(verbs.SendWR{ID: 4})
			a.Sent(4, verbs.ErrFlushed)
			a.WantState(verbs.SendQueueError)
			b.Received(1, verbs.Success)
			clear(b.MR.Bytes())

			move(c, b, a, verbs.Send, 2000)
			a.Move(verbs.ReadyToSend)
			move(c, a, b, verbs.Send, 2000)
		})
	}
}

func TestPKeys(t *testing.T) {
	w := rig.Simulated(t)
	for _, keys := range []struct {
		a, b  int
		match bool
	}{
		{0, rig.LimitedDefaultPKey, true},
		{rig.OtherPKey, rig.OtherPKey, true},
		{rig.LimitedOtherPKey, rig.OtherPKey, true},
		{rig.LimitedDefaultPKey, rig.LimitedDefaultPKey, false},
		{0, rig.OtherPKey, false},
	} {
		for _, kind := range []verbs.QPType{verbs.RC, verbs.UD} {
			w.Each(t, fmt.Sprint(kind, keys), func(c *rig.Case) {
				a, b := c.NewEnds(kind)
				c.Attr.PKeyIndex = keys.a
				a.Raise(verbs.ReadyToSend, b)
				c.Attr.PKeyIndex = keys.b
				b.Raise(verbs.ReadyToSend, a)
				if keys.match {
					move(c, a, b, verbs.Send, 8)
					return
				}
				b.Recv(1, 0, 100)
				a.Post(send(a, 1, 8))
				b.Quiet()
				c.WantCount(c.B, "drop_bad_pkey", 1)
			})
		}
	}
}
