// Package bytestream has what the byte streams over an RC QP share, whatever their
// wire: those of package cm, and rsockets.
package bytestream

import (
	"errors"
	"fmt"
	"io"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/verbs"
)

// Config sizes Queues.
type Config struct {
	// CQ takes all the completions. If it is nil, the Queues get one of their own.
	CQ *verbs.CQ
	// Inbound and Outbound are in bytes.
	Inbound, Outbound               int
	SendDepth, RecvDepth, MaxInline int
	// RecvSize is the room in each receive. WRITEs with immediate need none.
	RecvSize int
}

// Queues is what one end of a stream has on its device. A PD of its own keeps other
// peers out of its memory.
type Queues struct {
	CQ *verbs.CQ
	QP *verbs.QP
	// The peer WRITEs to Inbound, and this end from Outbound.
	Inbound, Outbound *verbs.MR
	made              []io.Closer
	config            Config
	// Receives take turns at the places after the caller's part of Inbound.
	nextPlace int
	receives  [64]verbs.RecvWR
}

// NewQueues returns Queues whose QP is in Init, with all its receives posted.
func NewQueues(device *verbs.Device, config Config) (_ *Queues, err error) {
	q := &Queues{CQ: config.CQ, config: config}
	defer func() {
		if err != nil {
			err = errors.Join(err, q.Close())
		}
	}()
	pd, err := device.NewPD()
	if err != nil {
		return nil, err
	}
	q.made = append(q.made, pd)
	if q.Inbound, err = pd.Alloc(config.Inbound+config.RecvDepth*config.RecvSize, verbs.LocalWrite|verbs.RemoteWrite); err != nil {
		return nil, err
	}
	q.made = append(q.made, q.Inbound)
	if q.Outbound, err = pd.Alloc(config.Outbound, 0); err != nil {
		return nil, err
	}
	q.made = append(q.made, q.Outbound)
	if q.CQ == nil {
		if q.CQ, err = device.NewCQ(config.SendDepth + config.RecvDepth); err != nil {
			return nil, err
		}
		q.made = append(q.made, q.CQ)
	}
	q.QP, err = pd.NewQP(verbs.QPConfig{
		SendCQ: q.CQ, RecvCQ: q.CQ, SendDepth: config.SendDepth, RecvDepth: config.RecvDepth,
		MaxBuffers: 1, MaxInline: config.MaxInline,
	})
	if err != nil {
		return nil, err
	}
	q.made = append(q.made, q.QP)
	if err := q.QP.Init(); err != nil {
		return nil, err
	}
	if err := q.PostReceives(config.RecvDepth); err != nil {
		return nil, err
	}
	return q, nil
}

// PostReceives posts n receives, in place of the oldest that have completed.
func (q *Queues) PostReceives(n int) error {
	for n > 0 {
		batch := q.receives[:min(n, len(q.receives))]
		if q.config.RecvSize > 0 {
			q.place(batch)
		}
		if _, err := q.QP.PostRecv(batch...); err != nil {
			return err
		}
		n -= len(batch)
	}
	return nil
}

func (q *Queues) place(receives []verbs.RecvWR) {
	for i := range receives {
		offset := q.config.Inbound + q.nextPlace*q.config.RecvSize
		receives[i] = verbs.RecvWR{ID: uint64(offset), Local: q.Inbound.Slice(offset, q.config.RecvSize)}
		q.nextPlace = (q.nextPlace + 1) % q.config.RecvDepth
	}
}

// Received returns the bytes of a completed receive, which last until it is posted again.
func (q *Queues) Received(done *verbs.Completion) []byte {
	return q.Inbound.Bytes()[done.ID:][:done.Len]
}

// Explain says why work has failed, or returns nil if the QP was only disconnected.
func (q *Queues) Explain(status verbs.Status) error {
	if status == verbs.ErrRetryExceeded {
		return fmt.Errorf("%w: %w", unix.ETIMEDOUT, status)
	}
	info, _ := q.QP.Query() // a closed QP leaves nothing to add
	return info.Err
}

// Close destroys all that NewQueues made.
func (q *Queues) Close() (err error) {
	for _, object := range slices.Backward(q.made) {
		err = errors.Join(err, object.Close())
	}
	return err
}
