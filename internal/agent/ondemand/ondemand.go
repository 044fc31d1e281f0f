// Package ondemand makes a device of any interface to which nothing is attached. It
// starts the user's own agent, in socket mode, when a program first needs one.
package ondemand

import (
	"cmp"
	"errors"
	"time"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/hostnet"
	"github.com/xroce/xroce/internal/roce/driver"
)

const (
	// startTime bounds the attempts to get a session from agents that keep stopping.
	startTime  = 30 * time.Second
	startPause = 10 * time.Millisecond
)

// ErrNoDevice says that a network namespace has nothing to make a device of.
var ErrNoDevice = errors.New("no interface of this network namespace is up and has an address; `ip link set lo up` makes one")

// Devices returns the attached interfaces of the calling thread's network namespace or,
// if there are none, all that are up and have an address. It starts nothing.
func Devices() (names []string, attached bool, err error) {
	if names, err = client.Attached(); len(names) > 0 || err != nil {
		return names, true, err
	}
	names, err = hostnet.Addressed()
	return names, false, err
}

// Open returns a context on an interface of the calling thread's network namespace.
// The name "" picks the only one that is attached or, with none, the first of Devices.
func Open(name string) (driver.Context, error) {
	if name == "" {
		names, attached, err := Devices()
		switch {
		case err != nil:
			return driver.Context{}, err
		case attached:
			return client.Open("")
		case len(names) == 0:
			return driver.Context{}, ErrNoDevice
		}
		name = names[0]
	}
	sessions, err := Dial([]string{name}, protocol.ContextSession)
	if err != nil {
		return driver.Context{}, err
	}
	return client.OpenOn(sessions[0])
}

// Dial is client.Dial for several interfaces, whose missing agents it starts in one
// process. An interface that fails is left out, and is an error only if all do.
func Dial(names []string, kind protocol.Kind) ([]*client.Session, error) {
	sessions := make([]*client.Session, len(names))
	errs := make([]error, len(names))
	// An agent that was there may be just stopping, and another program's may win the start.
	for deadline := time.Now().Add(startTime); ; {
		var missing []int
		for i, name := range names {
			if sessions[i] != nil || errs[i] != nil {
				continue
			}
			session, err := client.Dial(name, kind)
			if vacant(err) && time.Now().Before(deadline) {
				missing = append(missing, i)
			} else {
				sessions[i], errs[i] = session, err
			}
		}
		if len(missing) == 0 {
			return successes(sessions, errs)
		}
		var wanted []string
		for _, i := range missing {
			wanted = append(wanted, names[i])
		}
		for j, err := range launch(wanted) {
			if errors.Is(err, client.ErrAttached) {
				time.Sleep(startPause)
			} else {
				errs[missing[j]] = err
			}
		}
	}
}

// vacant reports whether an error of client.Dial leaves room for an agent of this user.
func vacant(err error) bool {
	return errors.Is(err, client.ErrNoAgent) || errors.Is(err, client.ErrImpostor)
}

func successes(sessions []*client.Session, errs []error) (open []*client.Session, err error) {
	for _, session := range sessions {
		if session != nil {
			open = append(open, session)
		}
	}
	if len(open) == 0 {
		return nil, cmp.Or(cmp.Or(errs...), ErrNoDevice)
	}
	return open, nil
}

// Status describes an interface's device, as it would be if it has no agent yet.
func Status(name string) (protocol.Status, error) {
	status, err := client.Ask(name, protocol.GetStatus)
	if vacant(err) {
		return agent.IdleStatus(name)
	}
	return status, err
}

// Counters returns a device's counters, which are 0 if it has no agent yet.
func Counters(name string) (map[string]uint64, error) {
	counters, err := client.Ask(name, protocol.GetCounters)
	if vacant(err) {
		return agent.IdleCounters()
	}
	return counters, err
}
