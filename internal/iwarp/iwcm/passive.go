package iwcm

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/iwarp/wire"
)

const (
	// The backlog counts the connections whose request is still to come, or to be answered.
	// Further ones wait in the kernel's queue.
	minBacklog, maxBacklog = 1024, 4096
	// requestTime is how long a connection has to send its request, unless the patience is less.
	requestTime = 5 * time.Second
	// acceptPause follows a failure, such as having no descriptor left.
	acceptPause = 50 * time.Millisecond
)

// Request is a peer that asks to connect. Its Endpoint must be closed.
type Request struct {
	*Endpoint
	From netip.AddrPort
	Peer Offer
}

// Listen gives each request to requested, on a goroutine of its own.
func (e *Endpoint) Listen(backlog int, requested func(Request)) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	backlog = min(max(backlog, minBacklog), maxBacklog)
	if err := e.socket.control(func(fd int) error { return unix.Listen(fd, backlog) }); err != nil {
		return explainBind(e.binding.Addr, err)
	}
	if e.stopListening == nil {
		var open context.Context
		open, e.stopListening = context.WithCancel(context.Background())
		e.manager.workers.Go(func() { e.serve(open, make(chan struct{}, backlog), requested) })
	}
	return nil
}

func (e *Endpoint) serve(open context.Context, places chan struct{}, requested func(Request)) {
	for {
		select {
		case places <- struct{}{}:
		case <-open.Done():
			return
		}
		s, peer, err := e.socket.accept()
		if errors.Is(err, os.ErrClosed) {
			return
		}
		if err != nil {
			<-places
			time.Sleep(acceptPause)
			continue
		}
		accepted := &Endpoint{manager: e.manager, binding: Binding{Addr: s.localAddr()}, socket: s, peer: peer, admitted: func() { <-places }}
		e.manager.workers.Go(func() {
			if accepted.hear(open) {
				requested(Request{accepted, peer, offerOf(accepted.request)})
			}
		})
	}
}

// hear reads the request, and closes the connection if no valid one comes in time.
func (e *Endpoint) hear(open context.Context) bool {
	s := e.socket
	_ = s.SetReadDeadline(time.Now().Add(min(requestTime, e.manager.patience()))) // it is open
	stop := context.AfterFunc(open, s.hangUp)
	request, err := wire.ReadStartup(s)
	if !stop() || err != nil || request.Reply || request.Revision == 0 {
		s.hangUp()
		e.admitted()
		return false
	}
	e.request = &request
	return true
}

// takeRequest needs e.mu, and returns nil if there is none to answer.
func (e *Endpoint) takeRequest() *wire.Startup {
	request := e.request
	if request != nil {
		e.request = nil
		e.admitted()
	}
	return request
}

// Accept answers the request. Established has been reported on return.
func (e *Endpoint) Accept(ours Offer) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	request := e.takeRequest()
	if request == nil {
		return os.ErrClosed
	}
	if err := e.socket.tune(ours.TrafficClass, e.manager.patience()); err != nil {
		return err
	}
	reply, terms := answer(request, ours, !e.manager.NoCRC)
	return e.handOver(ours, Offer{IRD: terms.ORD, ORD: terms.IRD}, terms, reply.Append(nil))
}

// Reject refuses the request, if there is one to answer.
func (e *Endpoint) Reject(private []byte) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if request := e.takeRequest(); request != nil {
		reply, _ := answer(request, Offer{Private: private}, !e.manager.NoCRC)
		reply.Reject = true
		_, _ = e.socket.Write(reply.Append(nil)) // a peer that has gone needs no answer
		e.socket.hangUp()
	}
}
