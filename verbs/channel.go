package verbs

import (
	"slices"

	"github.com/xroce/xroce/internal/notify"
	"github.com/xroce/xroce/internal/rdma"
)

// Channel tells which of several CQs has a completion, on a descriptor that an
// event loop can watch. To block on one CQ, CQ.Wait is simpler.
type Channel struct{ feed[*CQ] }

// NewChannel returns a Channel for the CQs of any Device.
func NewChannel() (*Channel, error) {
	queue, err := notify.New[*CQ]()
	if err != nil {
		return nil, err
	}
	return &Channel{feed[*CQ]{queue}}, nil
}

// Close closes the descriptor and ends all waits.
func (c *Channel) Close() error { return c.queue.Close() }

// arming is a CQ's request for one event.
type arming struct {
	// channel is nil until the CQ is first armed.
	channel              *Channel
	armed, solicitedOnly bool
}

// Notify puts the CQ on the channel, once, when it next gains a completion; with
// solicitedOnly, one for a Solicited message or for an error. Completions that
// already wait do not count, so Poll after Notify.
func (cq *CQ) Notify(channel *Channel, solicitedOnly bool) error {
	if channel == nil {
		return rdma.Errorf(ErrInvalid, "Notify needs a Channel")
	}
	d, a := cq.dev, &cq.arming
	if err := d.enter(&cq.closed); err != nil {
		return err
	}
	defer d.engine.Leave()
	if a.channel != channel {
		d.provider.ExpectEvents()
		channel.queue.Reserve(cq)
		if !slices.Contains(cq.channels, channel) {
			cq.channels = append(cq.channels, channel)
		}
	}
	if !a.armed {
		d.engine.Policy.AddSleepers(1)
	}
	*a = arming{channel: channel, armed: true, solicitedOnly: solicitedOnly && (!a.armed || a.solicitedOnly)}
	return nil
}

// announce follows each completion.
func (cq *CQ) announce(solicited bool) {
	if a := &cq.arming; a.armed && (solicited || !a.solicitedOnly) {
		cq.disarm()
		a.channel.queue.Add(cq)
	}
}

func (cq *CQ) disarm() {
	cq.arming.armed = false
	cq.dev.engine.Policy.AddSleepers(-1)
}

// withdraw ends the events of a CQ that is closing.
func (cq *CQ) withdraw() {
	if cq.arming.armed {
		cq.disarm()
	}
	for _, channel := range cq.channels {
		channel.queue.Remove(cq)
	}
}
