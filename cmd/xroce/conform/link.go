package conform

import (
	"context"
	"fmt"
	"time"

	"github.com/xroce/xroce/cmd/xroce/rawport"
	"github.com/xroce/xroce/internal/roce/wire"
)

// A PortLink is the Link to a real device.
type PortLink struct {
	*rawport.Port
	arrived chan *rawport.Packet
}

// OpenLink takes packets for any QP number that is as available as qpn.
func OpenLink(route rawport.Route, qpn wire.QPN) (_ *PortLink, err error) {
	l := &PortLink{arrived: make(chan *rawport.Packet, maxFrames)}
	l.Port, err = rawport.Open(route, qpn, func(p *rawport.Packet) {
		select {
		case l.arrived <- p:
		default: // no case draws that many
		}
	})
	return l, err
}

// Now implements Link.
func (*PortLink) Now() time.Time { return time.Now() }

// Receive implements Link.
func (l *PortLink) Receive(ctx context.Context, deadline time.Time) (*rawport.Packet, error) {
	if len(l.arrived) > 0 {
		return <-l.arrived, ctx.Err()
	}
	select {
	case p := <-l.arrived:
		return p, nil
	case <-time.After(time.Until(deadline)):
		return nil, nil
	case err := <-l.Failed():
		return nil, fmt.Errorf("receive: %w", err)
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
