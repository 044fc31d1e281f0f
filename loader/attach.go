package loader

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// AttachOptions configure Attach.
type AttachOptions struct {
	Mode Mode
	// Tagged is the first value for SetTagged.
	Tagged bool
	// Moved, if not nil, hears of each later change of Placement.
	Moved func(Placement)
	// Lost, if not nil, hears that the program is no longer attached.
	Lost func(cause error)
}

// An Attachment keeps a Device's program on an interface, in the best mode that
// works. It is safe for concurrent use. Its callbacks must not call it.
//
// A native XDP_TX on a veth vanishes unless the peer has native XDP or GRO, and
// the NDO_XMIT feature of our own end says whether it has. Both ends follow that
// feature, so they end up native in whichever order they attach.
type Attachment struct {
	device    *Device
	programID ebpf.ProgramID
	options   AttachOptions
	hook      *hook
	netdev    *netdev
	nics      *nicReader
	veth      bool
	inherited bool
	threading *threading // nil unless it is a veth

	recheck chan struct{}
	closing chan struct{}
	workers sync.WaitGroup

	mu        sync.Mutex
	placement Placement // its Mode is Auto while nothing is attached
	// refusal is why the driver turned native mode down, when it was as nic says.
	refusal   error
	nic       nic
	peerReady bool
	graceEnds time.Time
	tagged    atomic.Bool
}

// Attach puts the device's program on an interface of the calling thread's
// network namespace. It replaces an xroce program that is there already, in one
// step, so the caller must know that no agent is alive on the interface. If it
// then fails, the interface still has one of the two.
//
// If the driver resets the link, Attach returns once it is back, as do Close and
// RemoveLeftover.
func (d *Device) Attach(index int, options AttachOptions) (*Attachment, error) {
	id, err := d.ProgramID()
	if err != nil {
		return nil, err
	}
	a := &Attachment{device: d, options: options, recheck: make(chan struct{}, 1), closing: make(chan struct{})}
	a.programID = id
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
	if link, err := a.hook.link(); err == nil && a.veth {
		// Without it, streams are only slower.
		a.threading, _ = d.startThreading(link.Attrs().Name, index, a.inherited)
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
	a.veth = link.Type() == "veth"
	a.graceEnds = time.Now().Add(peerGrace)
	old, oldMode, err := a.hook.leftover()
	if err != nil {
		return err
	}
	if old == nil {
		return a.settle(link)
	}
	defer old.Close()
	a.inherited = true
	if err := a.hook.swap(oldMode, old, a.device.Receive); err != nil {
		return fmt.Errorf("replace the program of the previous agent: %w", err)
	}
	// Any peer has long had its chance to attach, and a needless move loses packets.
	a.placement.Mode, a.graceEnds = oldMode, time.Time{}
	if err = a.settle(link); err != nil && a.placement.Mode == Auto {
		err = errors.Join(err, a.hook.swap(oldMode, nil, old))
	}
	return err
}

// Placement returns how the program is attached.
func (a *Attachment) Placement() Placement {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.placement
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
	grace := time.NewTimer(peerGrace)
	defer grace.Stop()
	for {
		select {
		case <-a.closing:
			return
		case <-a.recheck:
		case <-grace.C:
		}
		began := time.Now()
		if err := a.review(); err != nil {
			if _, gone := a.hook.link(); gone != nil {
				err = fmt.Errorf("the interface is gone: %w", gone)
			}
			if a.options.Lost != nil {
				a.options.Lost(err)
			}
			return
		}
		if a.graceEnds.After(began) { // only this goroutine writes it
			grace.Reset(time.Until(a.graceEnds))
		}
	}
}

func (a *Attachment) review() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	link, err := a.hook.link()
	if err != nil {
		return err
	}
	if id, _ := occupant(link); id != a.programID {
		a.placement.Mode = Auto
		return errors.New("someone else removed or replaced the XDP program")
	}
	before := a.placement
	if err := a.settle(link); err != nil {
		return err
	}
	if a.placement != before && a.options.Moved != nil {
		a.options.Moved(a.placement)
	}
	return nil
}

// place carries out a choice. The kernel cannot run both modes at once, so a
// move leaves a short gap, in which RoCE packets are lost as on a wire.
func (a *Attachment) place(next Placement) error {
	if next.Mode != a.placement.Mode {
		if err := a.remove(); err != nil {
			return err
		}
	}
	if err := a.device.SetReplies(next.Replies); err != nil {
		return err
	}
	if next.Mode != a.placement.Mode {
		if err := a.hook.swap(next.Mode, nil, a.device.Receive); err != nil {
			return err
		}
	}
	a.placement = next
	return nil
}

func (a *Attachment) remove() error {
	if a.placement.Mode == Auto {
		return nil
	}
	// The program went with a deleted interface, or was taken off by someone else.
	err := a.hook.swap(a.placement.Mode, a.device.Receive, nil)
	if err != nil && !errors.Is(err, unix.ENODEV) && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("remove the XDP program: %w", err)
	}
	a.placement.Mode = Auto
	return nil
}

// Close takes the program off the interface.
func (a *Attachment) Close() error {
	a.stopFollowing()
	defer a.hook.close()
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.hook.awaitingLink(a.remove)
}

// Abandon is Close that leaves the program at work, for the next agent.
func (a *Attachment) Abandon() {
	a.stopFollowing()
	a.hook.close()
}

func (a *Attachment) stopFollowing() {
	close(a.closing)
	a.threading.close()
	a.netdev.events.Close()
	a.workers.Wait()
	a.netdev.close()
	a.nics.close()
}
