package client

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/hostnet/rtlink"
)

// ErrRemoved says that xroce has left the interface, and not only lost its agent.
var ErrRemoved = errors.New("the device has been removed")

// The pause between two looks for a new agent doubles from the first to the last.
const (
	firstPause = 10 * time.Millisecond
	lastPause  = 500 * time.Millisecond
)

// AwaitSuccessor waits until the session has ended and another agent serves its
// interface, and returns a session of the same kind with that one. It fails with
// ErrRemoved if none can come, and also once ctx ends or the session is closed.
func (s *Session) AwaitSuccessor(ctx context.Context) (next *Session, err error) {
	err = s.persist(ctx, func() (err error) {
		next, err = s.successor(s.kind)
		return err
	})
	return next, err
}

// persist waits for the session's end, and then repeats attempt until that settles.
func (s *Session) persist(ctx context.Context, attempt func() error) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-s.Done():
	}
	for pause := firstPause; ; pause = min(2*pause, lastPause) {
		if err := attempt(); err == nil || errors.Is(err, ErrRemoved) || errors.Is(err, net.ErrClosed) {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(pause):
		}
	}
}

// successor makes one attempt to reach the next agent.
func (s *Session) successor(kind protocol.Kind) (*Session, error) {
	if s.removed.Load() || !s.hooked {
		return nil, ErrRemoved
	}
	var next *Session
	err := s.atHome(func() (err error) {
		iface := &net.Interface{Index: s.index, Name: s.Interface}
		if next, err = open(iface, []addressing{protocol.Address}); errors.Is(err, ErrNoAgent) && bare(s.index) {
			return ErrRemoved
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return next.greet(kind)
}

func (s *Session) atHome(f func() error) error {
	s.homeMu.Lock()
	defer s.homeMu.Unlock()
	if s.home == nil {
		return fmt.Errorf("%w: %w", ipc.ErrClosed, net.ErrClosed)
	}
	return s.home.Do(f)
}

// bare reports that an interface is gone, or has no program. With no agent,
// there is nobody to send word of either.
func bare(index int) bool {
	link, err := rtlink.Read(nil, index)
	if err != nil {
		return errors.Is(err, unix.ENODEV)
	}
	return !rtlink.Hooked(link)
}
