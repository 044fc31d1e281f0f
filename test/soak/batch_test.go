//go:build full

package soak_test

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"sync/atomic"
	"unsafe"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/verbs"
)

// message returns the next work request, of up to limit bytes, with its data in place.
// Its number is also its immediate and the seed of its data.
func (c *connection) message(op verbs.Op, limit int) verbs.SendWR {
	wr := c.address
	wr.ID, wr.Op, wr.Imm = c.from.posted, op, uint32(c.from.posted)
	c.from.posted++
	slot, length := int(wr.ID%slots), c.random.IntN(limit>>c.random.IntN(10)+1)
	wr.Local, wr.Remote = c.from.mr.Slice(slot*slotSize, length), c.to.mr.Region().At(slot*slotSize)
	switch op {
	case verbs.FetchAdd:
		wr.Local.Len, wr.Remote, wr.Operand = 8, c.to.mr.Region().At(counterAt), 1
	case verbs.Read:
		pattern.Seed(wr.ID).Fill(c.to.bytes(slot, length))
	default:
		pattern.Seed(wr.ID).Fill(c.from.bytes(slot, length))
	}
	return wr
}

func (c *connection) checkData(id uint64, data []byte) error {
	c.count(bytesChecked, len(data))
	if err := pattern.Seed(id).Check(data); err != nil {
		return fmt.Errorf("message %d: %w", id, err)
	}
	return nil
}

// reliableBatch fails with verbs.ErrRetryExceeded only if nothing else is wrong.
func (c *connection) reliableBatch() error {
	ops := []verbs.Op{verbs.SendImm, verbs.Write, verbs.WriteImm, verbs.Read, verbs.FetchAdd}
	batch := make([]verbs.SendWR, 1+c.random.IntN(maxBatch))
	for i := range batch {
		batch[i] = c.message(ops[c.random.IntN(len(ops))], slotSize)
		if op := batch[i].Op; op == verbs.SendImm || op == verbs.WriteImm {
			if err := c.to.receiveInto(int(batch[i].ID % slots)); err != nil {
				return err
			}
		}
	}
	if _, err := c.from.qp.PostSend(batch...); err != nil {
		return err
	}
	var failure error
	var doubtful uint64 // atomics that may or may not have been done
	for _, wr := range batch {
		done, err := c.from.await()
		switch {
		case err != nil:
		case failure != nil && done.Status != verbs.ErrFlushed:
			err = fmt.Errorf("after a failure, work %d ended with %q", wr.ID, done.Status.Error())
		case done.Status == verbs.Success:
			err = c.checkOutcome(wr)
		default:
			failure, doubtful = cmp.Or(failure, done.Err()), doubtful+wr.Operand
		}
		if err != nil {
			return err
		}
	}
	if got := atomic.LoadUint64((*uint64)(unsafe.Pointer(&c.to.mr.Bytes()[counterAt]))); got < c.sum || got > c.sum+doubtful {
		return fmt.Errorf("the counter is %d after %d atomics and %d in doubt", got, c.sum, doubtful)
	}
	return failure
}

func (c *connection) checkOutcome(wr verbs.SendWR) error {
	c.count(messages(c.service), 1)
	slot, length := int(wr.ID%slots), wr.Local.Len
	switch wr.Op {
	case verbs.FetchAdd:
		c.count(atomics, 1)
		if got := binary.NativeEndian.Uint64(c.from.bytes(slot, 8)); got != c.sum {
			return fmt.Errorf("atomic %d fetched %d", c.sum, got)
		}
		c.sum++
		return nil
	case verbs.Read:
		return c.checkData(wr.ID, c.from.bytes(slot, length))
	case verbs.SendImm, verbs.WriteImm:
		done, err := c.to.await()
		if err != nil {
			return err
		}
		if done.Status != verbs.Success || done.Imm != wr.Imm || done.Len != length {
			return fmt.Errorf("message %d of %d bytes arrived as %+v", wr.ID, length, done)
		}
	}
	return c.checkData(wr.ID, c.to.bytes(slot, length))
}

// unreliableBatch lets messages be lost, but not changed or doubled.
func (c *connection) unreliableBatch() error {
	for c.to.posted < c.to.completed+slots {
		if err := c.to.receiveInto(slots + int(c.to.posted%slots)); err != nil {
			return err
		}
	}
	limit := slotSize
	if c.service == verbs.UD {
		limit = 4096
	}
	for range 1 + c.random.IntN(maxBatch) {
		wr := c.message(verbs.SendImm, limit)
		c.unseen[wr.Imm] = wr.Local.Len
		if _, err := c.from.qp.PostSend(wr); err != nil {
			return err
		}
	}
	for c.from.completed < c.from.posted {
		if done, err := c.from.await(); cmp.Or(err, done.Err()) != nil {
			return cmp.Or(err, done.Err())
		}
	}
	var arrived [slots]verbs.Completion
	n, err := c.to.cq.Poll(arrived[:])
	for _, done := range arrived[:n] {
		err = cmp.Or(err, c.to.accept(done), done.Err(), c.checkArrival(done))
	}
	return err
}

func (c *connection) checkArrival(done verbs.Completion) error {
	c.count(messages(c.service), 1)
	data := c.to.bytes(slots+int(done.ID%slots), done.Len)
	if done.Flags&verbs.HasGRH != 0 {
		data = data[verbs.GRHLen:]
	}
	if length, expected := c.unseen[done.Imm]; !expected || length != len(data) {
		return fmt.Errorf("message %d has arrived twice, or with the wrong length: %+v", done.Imm, done)
	}
	delete(c.unseen, done.Imm)
	return c.checkData(uint64(done.Imm), data)
}
