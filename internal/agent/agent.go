// Package agent is the driver of one device. It attaches a hook or binds UDP sockets, hands
// out contexts on its socket, follows the network for them, and cleans up after
// them. It is never on the data path.
package agent

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/cilium/ebpf"
	"go.uber.org/zap"

	"github.com/xroce/xroce/internal/agent/cgroup"
	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/hostnet"
	"github.com/xroce/xroce/internal/link/shm"
	"github.com/xroce/xroce/internal/namespace"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/maps"
)

// An Agent serves one interface. It is safe for concurrent use.
type Agent struct {
	config  Config
	groupID []uint32 // at most one
	log     *zap.Logger
	index   int

	namespace *namespace.Handle
	listener  *net.UnixListener
	backend   backend
	device    *loader.Device
	// programs are those that the attachment has used. It adds to them, until it closes.
	programs  []ebpf.ProgramID
	network   *hostnet.Network
	queues    *queuePool
	firewall  *firewallGuard
	groups    *groupTable
	self      *gsi
	cm        *manager
	meetings  meetings
	cgroups   *cgroup.Hierarchy // nil if none is mounted
	admission cgroup.Admission

	inspection inspection

	background, serving sync.WaitGroup
	stopping            chan struct{}
	released            chan struct{} // closed once the interface is as it was
	releaseErr          error
	done                chan struct{}
	// leaving is set when the program and the contexts are to stay, for another agent.
	leaving atomic.Bool

	// mu is taken inside the network's lock, so its holder must not call the network.
	mu         sync.Mutex
	attachment *loader.Attachment
	stopped    bool
	stopper    *peer // who asked it to stop, and waits for the answer
	cause      error // why it stopped, unless it was asked to
	state      hostnet.State
	port       driver.Port
	installed  map[netip.Addr]wire.VLAN // the addresses that XDP has
	peers      map[*peer]struct{}
	users      map[uint32]*usage
	tenants    map[maps.Slot]*tenant
	lastSlot   maps.Slot
	demand     demand
}

// Start attaches to an interface of the calling thread's network namespace, and
// returns once the device can be opened. It takes over the contexts of an agent
// that has died, or that is of another build. If it fails, the interface is as it
// was, though such an agent may have stopped.
func Start(config Config) (*Agent, error) {
	iface, err := client.FindInterface(config.Interface)
	if err != nil {
		return nil, err
	}
	if err := config.checkInterface(iface); err != nil {
		return nil, err
	}
	if config, err = config.withDefaults(); err != nil {
		return nil, err
	}
	groupID, err := lookUpGroup(config.Group)
	if err != nil {
		return nil, err
	}
	a := &Agent{
		config:    config,
		groupID:   groupID,
		log:       config.Log.With(zap.String("interface", iface.Name)),
		index:     iface.Index,
		queues:    newQueuePool(),
		meetings:  meetings{waiting: map[invitation]chan shm.End{}},
		stopping:  make(chan struct{}),
		released:  make(chan struct{}),
		done:      make(chan struct{}),
		installed: map[netip.Addr]wire.VLAN{},
		peers:     map[*peer]struct{}{},
		users:     map[uint32]*usage{},
		tenants:   map[maps.Slot]*tenant{},
	}
	if a.backend = (kernelBackend{a}); config.usesSockets(iface) {
		a.backend = newSocketBackend(a)
	}
	a.groups = newGroupTable(a)
	if err := a.setUp(iface); err != nil {
		a.leaving.Store(true)
		a.stop(err)
		a.tearDown()
		return nil, errors.Join(err, a.releaseErr)
	}
	if config.OnDemand {
		a.mu.Lock()
		a.linger()
		a.mu.Unlock()
	}
	a.background.Go(a.accept)
	names := append(a.namespace.Names(), config.Supervision.Names...)
	a.background.Go(func() { a.watchNamespace(names) })
	go func() {
		<-a.stopping
		a.tearDown()
	}()
	return a, nil
}

// setUp touches the interface last, when little is left that can fail.
func (a *Agent) setUp(iface *net.Interface) (err error) {
	if a.namespace, err = namespace.Current(); err != nil {
		return err
	}
	if err := a.backend.open(iface); err != nil {
		return err
	}
	if a.self, err = a.openSelf(); err != nil {
		return err
	}
	a.cm = startManager(a)
	return a.backend.start()
}

func (a *Agent) attach() error {
	logPlacement := func(p loader.Placement) {
		a.log.Info("attached", zap.Stringer("mode", p.Mode), zap.String("reason", p.Reason))
	}
	a.mu.Lock() // so that no change of the link falls between the attachment and its observer
	defer a.mu.Unlock()
	attachment, err := a.device.Attach(a.index, loader.AttachOptions{
		Mode:   a.config.Mode,
		Tagged: a.hasVLANs(),
		Attaching: func(id ebpf.ProgramID) {
			a.programs = append(a.programs, id)
			if attaching := a.config.Supervision.Attaching; attaching != nil {
				attaching(id)
			}
		},
		Moved: logPlacement,
		Lost:  a.stop,
	})
	if err != nil {
		return err
	}
	a.attachment = attachment
	logPlacement(attachment.Placement())
	return nil
}

// Done is closed when the agent has stopped, whether by Close, by `xroce
// detach`, or because its interface went away.
func (a *Agent) Done() <-chan struct{} { return a.done }

// Close tells open contexts that the device is gone, and detaches. If the agent
// had stopped without being asked to, Close returns the reason.
func (a *Agent) Close() error {
	a.stop(nil)
	<-a.done
	return errors.Join(a.cause, a.releaseErr)
}

func (a *Agent) stop(cause error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.stopLocked(cause)
}

func (a *Agent) stopLocked(cause error) {
	if !a.stopped {
		a.stopped, a.cause = true, cause
		close(a.stopping)
	}
}

// tearDown undoes as much of setUp as was done. Whoever asked for it hears how it
// went once nothing here writes to the device any more, and is disconnected last.
func (a *Agent) tearDown() {
	leaving := a.leaving.Load()
	if leaving {
		a.closeListener() // so that those who are cut off next reach the successor
	}
	if a.cm != nil {
		a.cm.close(!leaving)
	}
	if a.self != nil {
		a.warn("cannot close the agent's own context", a.self.close())
	}
	a.evictTenants()
	a.releaseErr = a.backend.stop(leaving)
	a.closeListener()
	a.background.Wait()
	a.disconnect(func(p *peer) bool { return p != a.stopper })
	if a.network != nil {
		a.network.Close()
	}
	close(a.released)

	a.disconnect(func(*peer) bool { return true })
	a.serving.Wait()
	a.groups.close()
	a.backend.close(leaving)
	if a.namespace != nil {
		_ = a.namespace.Close()
	}
	a.log.Info("stopped", zap.Error(a.cause))
	close(a.done)
}

func (a *Agent) closeListener() {
	if a.listener != nil {
		_ = a.listener.Close()
	}
}

// disconnect ends the chosen connections, and waits until they are cleaned up.
func (a *Agent) disconnect(chosen func(*peer) bool) {
	var ending []*peer
	a.mu.Lock()
	for p := range a.peers {
		if chosen(p) {
			a.hangUp(p)
			ending = append(ending, p)
		}
	}
	a.mu.Unlock()
	for _, p := range ending {
		<-p.served
	}
}

// hangUp ends a connection because the agent is stopping.
func (a *Agent) hangUp(p *peer) {
	if !a.leaving.Load() {
		protocol.Removed.Send(p.conn, ipc.None{})
	}
	p.conn.Close()
}

func (a *Agent) evictTenants() {
	a.mu.Lock()
	tenants := a.sortedTenants()
	a.mu.Unlock()
	for _, t := range tenants {
		t.evict()
	}
	for _, t := range tenants {
		<-t.reclaimed
	}
}

// sortedTenants needs a.mu.
func (a *Agent) sortedTenants() []*tenant {
	tenants := make([]*tenant, 0, len(a.tenants))
	for _, t := range a.tenants {
		tenants = append(tenants, t)
	}
	slices.SortFunc(tenants, func(x, y *tenant) int { return int(x.slot) - int(y.slot) })
	return tenants
}

// warn logs a failure that there is nobody to return to.
func (a *Agent) warn(what string, err error) {
	if err != nil {
		a.log.Warn(what, zap.Error(err))
	}
}
