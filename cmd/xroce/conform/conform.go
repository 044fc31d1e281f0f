// Package conform tests another device's responder and requester against the rules of the
// reliable connection. It plays the other end packet by packet, right or wrong.
//
// IBA is volume 1 of the InfiniBand Architecture Specification, and RoCEv2 its Annex A17.
package conform

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/xroce/xroce/cmd/xroce/rawport"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/verbs"
)

// A Case tests one rule.
type Case struct {
	Name, Rule string
	needs      needs
	// fatal is set if the rule has the device's QP fail.
	fatal bool
	run   func(*session)
}

// Cases returns all, those first that leave a connection fit for the next.
func Cases() []Case {
	return slices.Concat(sequenceCases, dropCases, writeCases, receiveCases, readCases, atomicCases, refusalCases, requesterCases)
}

// needs are what a case asks of the device's end of the connection.
type needs struct {
	// The QP serves the operations of access, and refuses those of denied.
	access, denied verbs.Access
	// memory is set for a buffer of bufferPackets packets, and end if its size must be exact.
	memory, end bool
	receives    receives
	// wrap is set if the first PSN has to be wrapPSN.
	wrap bool
	// request is what the device is to post, in one packet unless segmented is set.
	request   wire.Operation
	segmented bool
	// fewRetries is set if both of its retry counts have to be fewRetries.
	fewRetries bool
}

// receives says what is posted at the device.
type receives uint8

const (
	anyReceives receives = iota
	noReceives
	// shortReceives have shortLength bytes, and longReceives bufferPackets packets.
	shortReceives
	longReceives
	// someReceives are of either length.
	someReceives
)

const (
	bufferPackets = 4
	shortLength   = 16
	fewRetries    = 2
	wrapPSN       = wire.MaxPSN - 1
)

// length returns that of the request.
func (n *needs) length(mtu wire.MTU) int {
	switch {
	case n.request == wire.FetchAdd:
		return 8
	case n.segmented:
		return 3*int(mtu) - 3
	}
	return shortLength
}

// A Setup has the device make a QP, and tells the two ends of each other.
type Setup interface {
	// lacks returns why the set-up cannot give a case what it needs, or "".
	lacks(n *needs) string
	// connect returns errSpent if the device gives no further connection.
	connect(ctx context.Context, n *needs) (*connection, error)
	// shares reports whether a case may use the connection of the one before, and leave it to the next.
	shares(n *needs) bool
}

// spentError says why there are no further connections.
type spentError string

func (e spentError) Error() string { return string(e) }

// A connection is the tester's end. Its PSNs move on as the cases run.
type connection struct {
	qpn, peerQPN wire.QPN
	// psn is the next that the device expects, and peerPSN the next that it sends.
	psn, peerPSN wire.PSN
	mtu          wire.MTU
	access       verbs.Access
	// buffer is the device's. Its Len is 0 if there is none.
	buffer verbs.Region
	// provoke, if not nil, makes the device post its request.
	provoke func(*session)
	close   func()
}

// A Link is the way to the device and back.
type Link interface {
	Send(packet []byte, marks rawport.Marks) (frame []byte, err error)
	// Receive returns nil if no packet has come by the deadline.
	Receive(ctx context.Context, deadline time.Time) (*rawport.Packet, error)
	Now() time.Time
}

// A Verdict is the outcome of a case.
type Verdict string

// The verdicts.
const (
	Pass Verdict = "pass"
	Fail Verdict = "fail"
	Skip Verdict = "skip"
)

// Result is what `xroce conform --json` prints.
type Result struct {
	Case    string  `json:"case"`
	Verdict Verdict `json:"verdict"`
	Rule    string  `json:"rule"`
	Detail  string  `json:"detail"`
	// Capture is the file that has the packets of a failure.
	Capture string `json:"capture,omitzero"`

	Took   time.Duration `json:"-"`
	Frames []Frame       `json:"-"`
}

// A Frame has passed in either direction.
type Frame struct {
	Bytes []byte
	At    time.Time
}

// A Tester runs cases against one device. It is not safe for concurrent use.
type Tester struct {
	Setup Setup
	Link  Link
	// Wait is how long an answer may take, and Silence how long none must come.
	Wait, Silence time.Duration

	// kept is the connection that the last case has left, if any.
	kept  *connection
	spent spentError
}

// Run returns an error only if no more cases can be run.
func (t *Tester) Run(ctx context.Context, c *Case) (Result, error) {
	result := Result{Case: c.Name, Rule: c.Rule, Verdict: Skip, Detail: t.Setup.lacks(&c.needs)}
	if result.Detail != "" {
		return result, nil
	}
	began := t.Link.Now()
	conn, err := t.connect(ctx, &c.needs)
	if errors.As(err, &t.spent) {
		result.Detail = t.spent.Error()
		return result, nil
	}
	if err != nil {
		return result, err
	}
	s := t.newSession(ctx, conn, &c.needs)
	if conn.provoke != nil {
		conn.provoke(s)
	}
	c.run(s)
	result.Verdict, result.Detail, result.Frames = s.verdict, s.detail, s.frames
	result.Took = t.Link.Now().Sub(began)

	t.kept = conn
	if c.fatal || !t.Setup.shares(&c.needs) || s.verdict == Fail && !t.newSession(ctx, conn, &needs{}).recover() {
		t.Close()
	}
	return result, s.err
}

func (t *Tester) connect(ctx context.Context, n *needs) (*connection, error) {
	if t.kept != nil && t.Setup.shares(n) && (!n.wrap || t.kept.psn == wrapPSN) {
		return t.kept, t.drain(ctx)
	}
	if t.spent != "" {
		return nil, t.spent
	}
	t.Close()
	if err := t.drain(ctx); err != nil {
		return nil, err
	}
	return t.Setup.connect(ctx, n)
}

// settleTime is how long a packet of the last case may be on its way.
const settleTime = 20 * time.Millisecond

// drain gives up on a device that never stops sending.
func (t *Tester) drain(ctx context.Context) error {
	for end := t.Link.Now().Add(t.Wait); t.Link.Now().Before(end); {
		if p, err := t.Link.Receive(ctx, t.Link.Now().Add(settleTime)); p == nil {
			return err
		}
	}
	return nil
}

// Close ends the connection that is kept, if any.
func (t *Tester) Close() {
	if t.kept != nil && t.kept.close != nil {
		t.kept.close()
	}
	t.kept = nil
}
