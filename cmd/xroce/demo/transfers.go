package demo

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/verbs"
)

const (
	// messageSize takes many packets, and ends in a padded one.
	messageSize = 256<<10 + 3
	allAccess   = verbs.LocalWrite | verbs.RemoteWrite | verbs.RemoteRead | verbs.RemoteAtomic

	immediate                   = 0x78726f63
	oldValue, newValue, operand = 1000, 2000, 42
)

var operations = []struct {
	name    string
	request verbs.SendWR
}{
	{"SEND", verbs.SendWR{Op: verbs.Send}},
	{"SEND with immediate", verbs.SendWR{Op: verbs.SendImm, Imm: immediate}},
	{"WRITE", verbs.SendWR{Op: verbs.Write}},
	{"WRITE with immediate", verbs.SendWR{Op: verbs.WriteImm, Imm: immediate}},
	{"READ", verbs.SendWR{Op: verbs.Read}},
	{"compare-and-swap", verbs.SendWR{Op: verbs.CompareSwap, Compare: oldValue, Operand: newValue}},
	{"fetch-and-add", verbs.SendWR{Op: verbs.FetchAdd, Operand: operand}},
}

// side is one end of a connection. Closing its device frees it.
type side struct {
	cq *verbs.CQ
	qp *verbs.QP
	mr *verbs.MR
}

func newSide(dev *verbs.Device, heap bool) (s side, err error) {
	pd, err := dev.NewPD()
	if err != nil {
		return side{}, err
	}
	if s.cq, err = dev.NewCQ(4); err != nil {
		return side{}, err
	}
	if s.qp, err = pd.NewQP(verbs.QPConfig{SendCQ: s.cq, RecvCQ: s.cq}); err != nil {
		return side{}, err
	}
	if heap {
		s.mr, err = pd.Register(make([]byte, messageSize), allAccess)
	} else {
		s.mr, err = pd.Alloc(messageSize, allAccess)
	}
	return s, err
}

func (s side) wait(ctx context.Context) (verbs.Completion, error) {
	ctx, cancel := context.WithTimeout(ctx, stepLimit)
	defer cancel()
	var done [1]verbs.Completion
	if _, err := s.cq.Wait(ctx, done[:]); err != nil {
		return verbs.Completion{}, err
	}
	return done[0], done[0].Err()
}

// connection joins the side that posts to its target.
type connection struct{ from, to side }

func connect(a, b *end, heap bool) (c connection, err error) {
	if c.from, err = newSide(a.dev, heap); err != nil {
		return c, err
	}
	if c.to, err = newSide(b.dev, heap); err != nil {
		return c, err
	}
	from, to := c.from.qp.Endpoint(), c.to.qp.Endpoint()
	return c, errors.Join(c.from.qp.Connect(to), c.to.qp.Connect(from))
}

func showTransfers(ctx context.Context, out io.Writer, a, b *end) error {
	onDevice, err := connect(a, b, false)
	if err != nil {
		return err
	}
	onHeap, err := connect(a, b, true)
	if err != nil {
		return err
	}
	const row = "  %-26s %-15s %s\n"
	fmt.Fprintf(out, "\n%-28s %-15s %s\n", "RC operation", "device memory", "heap memory")
	for i, operation := range operations {
		if err := onDevice.try(ctx, operation.request, pattern.Seed(i)); err != nil {
			return fmt.Errorf("%s on device memory: %w", operation.name, err)
		}
		if err := onHeap.try(ctx, operation.request, pattern.Seed(i)); err != nil {
			return fmt.Errorf("%s on heap memory: %w", operation.name, err)
		}
		fmt.Fprintf(out, row, operation.name, "verified", "verified")
	}
	return nil
}

// try runs one operation and checks all that it should have done.
func (c connection) try(ctx context.Context, request verbs.SendWR, seed pattern.Seed) error {
	switch request.Op {
	case verbs.CompareSwap:
		return c.tryAtomic(ctx, request, newValue)
	case verbs.FetchAdd:
		return c.tryAtomic(ctx, request, oldValue+operand)
	}
	source, sink := c.from.mr.Bytes(), c.to.mr.Bytes()
	if request.Op == verbs.Read {
		source, sink = sink, source
	}
	seed.Fill(source)
	clear(sink)
	needsReceive := request.Op == verbs.Send || request.Imm != 0
	if needsReceive {
		if _, err := c.to.qp.PostRecv(verbs.RecvWR{Local: c.to.mr.Slice(0, messageSize)}); err != nil {
			return err
		}
	}
	if err := c.post(ctx, request, messageSize); err != nil {
		return err
	}
	if needsReceive {
		got, err := c.to.wait(ctx)
		if err != nil {
			return err
		}
		if got.Len != messageSize || got.Imm != request.Imm {
			return fmt.Errorf("the target saw %d bytes and immediate %#x, not %d and %#x", got.Len, got.Imm, messageSize, request.Imm)
		}
	}
	return seed.Check(sink)
}

func (c connection) tryAtomic(ctx context.Context, request verbs.SendWR, want uint64) error {
	result, target := c.from.mr.Bytes(), c.to.mr.Bytes()
	binary.NativeEndian.PutUint64(result, 0)
	binary.NativeEndian.PutUint64(target, oldValue)
	if err := c.post(ctx, request, 8); err != nil {
		return err
	}
	if returned, left := binary.NativeEndian.Uint64(result), binary.NativeEndian.Uint64(target); returned != oldValue || left != want {
		return fmt.Errorf("it returned %d and left %d, not %d and %d", returned, left, oldValue, want)
	}
	return nil
}

func (c connection) post(ctx context.Context, request verbs.SendWR, size int) error {
	request.Local, request.Remote = c.from.mr.Slice(0, size), c.to.mr.Region().At(0)
	if _, err := c.from.qp.PostSend(request); err != nil {
		return err
	}
	_, err := c.from.wait(ctx)
	return err
}
