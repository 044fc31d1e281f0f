package loader

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cilium/ebpf"
)

// AttachOptions configure Attach.
type AttachOptions struct {
	Mode Mode
	// Tagged is the first value for SetTagged.
	Tagged bool
	// Attaching, if not nil, hears of each program before the interface has it.
	Attaching func(ebpf.ProgramID)
	// Moved, if not nil, hears of each later change of Placement.
	Moved func(Placement)
	// Lost, if not nil, hears that the program is no longer attached.
	Lost func(cause error)
}

// reviewInterval is how often an attachment at tc is reviewed. Its removal sends no event.
const reviewInterval = time.Second

// An Attachment keeps a Device's program on an interface, in the best mode that
// works. It is safe for concurrent use. Its callbacks must not call it.
type Attachment struct {
	device  *Device
	options AttachOptions
	hook    *hook
	netdev  *netdev
	nics    *nicReader
	peer    *peerWatch // nil unless it is a veth in tc mode

	recheck chan struct{}
	closing chan struct{}
	workers sync.WaitGroup

	mu        sync.Mutex
	placement Placement
	residents residents
	// refusal is why the driver turned native mode down, when it was as nic says.
	refusal error
	nic     nic
	// foreign stays once it is set. A tool that reloads its XDP program must find the place free.
	foreign *ForeignProgramError
	tagged  atomic.Bool
}

// Attach puts the device's program on an interface of the calling thread's
// network namespace. It replaces an xroce program that is there already, in one
// step, so the caller must know that no agent is alive on the interface. If it
// then fails, the interface still has one of the two.
//
// If the driver resets the link, Attach returns once it is back, as do Close and
// RemoveLeftover.
func (d *Device) Attach(index int, options AttachOptions) (_ *Attachment, err error) {
	a := &Attachment{device: d, options: options, recheck: make(chan struct{}, 1), closing: make(chan struct{})}
	a.tagged.Store(options.Tagged)
	if a.hook, err = openHook(index); err != nil {
		return nil, err
	}
	if a.nics, err = openNICReader(a.hook); err != nil {
		a.hook.close()
		return nil, err
	}
	if a.netdev, err = openNetdev(); err != nil {
		a.nics.close()
		a.hook.close()
		return nil, err
	}
	if err := a.hook.awaitingLink(a.start); err != nil {
		a.Abandon()
		return nil, err
	}
	a.workers.Go(func() { a.netdev.watch(a.Recheck) })
	a.workers.Go(a.follow)
	if a.peer != nil {
		a.workers.Go(func() { a.peer.run(a.Recheck) })
	}
	return a, nil
}

func (a *Attachment) start() error {
	link, err := a.hook.link()
	if err != nil {
		return err
	}
	if err := checkReceives(link); err != nil {
		return err
	}
	if a.residents, err = a.hook.residents(); err != nil {
		return err
	}
	if link.Type() == "veth" && (a.options.Mode == Auto || a.options.Mode == TC) {
		if a.peer, err = watchPeer(link); err != nil {
			return err
		}
	}
	return a.settle(link)
}

// Placement returns how the program is attached.
func (a *Attachment) Placement() Placement {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.placement
}

// Program returns the one that is attached.
func (a *Attachment) Program() ebpf.ProgramID {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.residents[a.placement.Mode].id
}

// Recheck has the choice of mode reviewed, as after a change to the interface.
// It does not block.
func (a *Attachment) Recheck() {
	select {
	case a.recheck <- struct{}{}:
	default:
	}
}

// SetTagged says whether the device has addresses on VLANs. It does not block.
func (a *Attachment) SetTagged(tagged bool) {
	if a.tagged.Swap(tagged) != tagged {
		a.Recheck()
	}
}

func (a *Attachment) follow() {
	ticker := time.NewTicker(reviewInterval)
	defer ticker.Stop()
	for {
		select {
		case <-a.closing:
			return
		case <-a.recheck:
		case <-ticker.C:
			if a.Placement().Mode != TC {
				continue
			}
		}
		if err := a.review(); err != nil {
			if _, gone := a.hook.link(); gone != nil {
				err = fmt.Errorf("the interface is gone: %w", gone)
			}
			if a.options.Lost != nil {
				a.options.Lost(err)
			}
			return
		}
	}
}

func (a *Attachment) review() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	before := a.placement
	runs, err := a.hook.runs(before.Mode, a.residents[before.Mode].id)
	if err != nil {
		return err
	}
	link, err := a.hook.link()
	if err != nil {
		return err
	}
	// Auto makes way for an XDP program that has taken the place of ours.
	if displaced := a.options.Mode == Auto && before.Mode == Native && hasXDPProgram(link); !runs && !displaced {
		return fmt.Errorf("someone else removed or replaced the %s program", before.Mode.hook())
	}
	if err := a.settle(link); err != nil {
		return err
	}
	if a.placement != before && a.options.Moved != nil {
		a.options.Moved(a.placement)
	}
	return nil
}

// A hookError says that the interface would not take a program.
type hookError struct{ error }

func (e *hookError) Unwrap() error { return e.error }

// place carries out a choice. The new program is on before the old is off, so a move
// loses no packets, and a failure changes nothing.
func (a *Attachment) place(next Placement) error {
	program, err := a.device.Program(next.Mode)
	if err != nil {
		return err
	}
	if err := a.install(next.Mode, program); err != nil {
		return err
	}
	if err := a.device.SetReplies(next.Replies); err != nil {
		return err
	}
	a.placement = next
	return a.hook.evictAllBut(a.residents, next.Mode)
}

// install makes a program the resident in a mode.
func (a *Attachment) install(mode Mode, program *ebpf.Program) error {
	id, err := programID(program)
	if err != nil || a.residents[mode].id == id {
		return err
	}
	own, err := program.Clone()
	if err != nil {
		return err
	}
	if a.options.Attaching != nil {
		a.options.Attaching(id)
	}
	if err := a.hook.seat(a.residents, mode, resident{own, id}); err != nil {
		return errors.Join(&hookError{err}, own.Close())
	}
	return nil
}

// Close takes the program off the interface.
func (a *Attachment) Close() error {
	a.stopFollowing()
	defer a.hook.close()
	a.mu.Lock()
	defer a.mu.Unlock()
	defer a.residents.close()
	return a.hook.awaitingLink(func() error { return a.hook.evictAllBut(a.residents, Auto) })
}

// Abandon is Close that leaves the program at work, for the next agent.
func (a *Attachment) Abandon() {
	a.stopFollowing()
	a.hook.close()
	a.mu.Lock()
	defer a.mu.Unlock()
	a.residents.close()
}

func (a *Attachment) stopFollowing() {
	close(a.closing)
	a.netdev.events.Close()
	a.peer.close()
	a.workers.Wait()
	a.netdev.close()
	a.nics.close()
}
