package client

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/maps"
)

// Ask makes one call in an AdminSession of its own.
func Ask[Reply any](iface string, method ipc.Method[ipc.None, Reply]) (Reply, error) {
	s, err := Dial(iface, protocol.AdminSession)
	if err != nil {
		var none Reply
		return none, err
	}
	defer s.Close()
	return Call(s, method, ipc.None{})
}

// QPs lists the QPs of the contexts in a status.
func (s *Session) QPs(status *protocol.Status) ([]protocol.QPStatus, error) {
	return gather(s, status, protocol.GetQPs, func(qp *protocol.QPStatus) *protocol.Holder { return &qp.Holder })
}

// MRs lists the regions and windows of the contexts in a status.
func (s *Session) MRs(status *protocol.Status) ([]protocol.MRStatus, error) {
	return gather(s, status, protocol.GetMRs, func(mr *protocol.MRStatus) *protocol.Holder { return &mr.Holder })
}

func gather[T protocol.QPStatus | protocol.MRStatus](s *Session, status *protocol.Status, method ipc.Method[maps.Slot, []T], holder func(*T) *protocol.Holder) ([]T, error) {
	var all []T
	for _, c := range status.Contexts {
		some, err := Call(s, method, c.Slot)
		if err != nil {
			return nil, err
		}
		for i := range some {
			*holder(&some[i]) = protocol.Holder{Interface: status.Interface, Context: c.Slot, PID: c.PID, Command: c.Command}
		}
		all = append(all, some...)
	}
	return all, nil
}

// A Snapshot is all that moves on a device, at about one time.
type Snapshot struct {
	At       time.Time
	Status   protocol.Status
	Counters map[string]uint64
	QPs      []protocol.QPStatus
}

// Snapshot reads the device's status, its counters and its QPs.
func (s *Session) Snapshot() (snapshot Snapshot, err error) {
	if snapshot.Status, err = Call(s, protocol.GetStatus, ipc.None{}); err != nil {
		return snapshot, err
	}
	if snapshot.Counters, err = Call(s, protocol.GetCounters, ipc.None{}); err != nil {
		return snapshot, err
	}
	snapshot.At = time.Now()
	snapshot.QPs, err = s.QPs(&snapshot.Status)
	return snapshot, err
}

// ErrRefused matches the error of Dismiss for an agent that stays.
var ErrRefused = errors.New("refuses to stop")

// Dismiss asks whoever listens at an address to detach, unless it has contexts. That
// may be any user, and is trusted with nothing.
func Dismiss(ctx context.Context, iface *net.Interface, address *net.UnixAddr) error {
	socket, err := net.DialUnix("unix", nil, address)
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = socket.Close() })()
	s, err := Greet(socket, iface.Name, protocol.AdminSession)
	if err != nil {
		return err
	}
	defer s.Close()
	if _, err = Call(s, protocol.Detach, protocol.DetachRequest{}); err == nil || errors.Is(err, ErrNoAgent) {
		return err
	}
	return fmt.Errorf("%w: %w", ErrRefused, err)
}
