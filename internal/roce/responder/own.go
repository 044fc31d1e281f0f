package responder

import (
	"runtime"
	"unsafe"

	"github.com/cilium/ebpf"

	"github.com/xroce/xroce/bpf"
	"github.com/xroce/xroce/internal/bpfvm"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/setup"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// Own is a context's responder in its own process, for packets that are already in
// memory. It works on the context's records under their locks, so a hook in the kernel
// may be serving the context too. It leaves every payload and reply to the library.
//
// One goroutine at a time may call Receive. The rest is safe for concurrent use.
type Own struct {
	*setup.Settings

	device *Device
	slot   maps.Slot
	train  bpf.XDPTrain
	// envelope is what train.Network says.
	envelope wire.Envelope
}

// NewOwn returns the responder of a state, which must outlast it. It has no addresses.
func NewOwn(state *maps.State) (*Own, error) {
	d, err := newDevice(1)
	if err != nil {
		return nil, err
	}
	o := &Own{Settings: d.Settings, device: d, slot: state.Slot}
	if err := o.view(state); err != nil {
		_ = d.Close() // only memory
		return nil, err
	}
	return o, nil
}

func (o *Own) view(state *maps.State) error {
	machine, specs, index := o.device.machine, &o.device.specs, uint32(o.slot)
	machine.Map(bpf.XDPMapXrCounters).View(bytesOf(unsafe.Slice(state.Received, 1)))
	for outer, memory := range map[*ebpf.MapSpec][]byte{
		specs.XrQps:        bytesOf(state.QPs),
		specs.XrKeys:       bytesOf(state.Keys),
		specs.XrRecvQueues: bytesOf(state.RecvQueues),
		specs.XrInboxes:    state.Inbox.Bytes(),
	} {
		if err := machine.Map(outer.Name).SetInner(index, bpfvm.NewView(outer.InnerMap, memory)); err != nil {
			return err
		}
	}
	// The context's phases are those of the kernel's CPUs. This responder needs none, since
	// it runs under the lock that whoever revokes a key holds.
	private := specs.XrContexts.InnerMap.Copy()
	private.Flags = 0
	context, _, err := bpfvm.NewArray(private)
	if err != nil {
		return err
	}
	if err := machine.Map(bpf.XDPMapXrContexts).SetInner(index, context); err != nil {
		return err
	}
	o.SetSegment(0, state.FirstSegment())
	return machine.Map(bpf.XDPMapXrOwners).Put(index, &bpf.XDPOwner{Live: 1})
}

func bytesOf[T maps.QP | maps.Key | maps.RecvQueue | maps.ResponderCounters](records []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(&records[0])), len(records)*int(unsafe.Sizeof(records[0])))
}

// SetSegment says where an array of device memory is mapped or, with nil, that it is
// about to go. On return the responder has let go of what was there.
func (o *Own) SetSegment(segment maps.Segment, memory []byte) {
	var view *bpfvm.Map
	if memory != nil {
		view = bpfvm.NewView(o.device.specs.XrMemory.InnerMap, memory)
	}
	// Every segment has a place, and a view has nothing to free.
	_ = o.device.machine.Map(bpf.XDPMapXrMemory).SetInner(setup.SegmentIndex(o.slot, segment), view)
}

// Receive checks a train's packets, and leaves their records in the inbox. Those with
// maps.FlagInTrain point into its bytes, which must not be on a stack. It does not allocate.
func (o *Own) Receive(train *driver.Train, now mono.Time) {
	if train.Stride <= 0 {
		return
	}
	t := &o.train
	if envelope := train.Envelope(); envelope != o.envelope {
		o.envelope = envelope
		template := envelope.Template()
		copy(t.Network[:], template.Network())
	}
	t.Address = uint64(uintptr(unsafe.Pointer(unsafe.SliceData(train.Bytes))))
	t.Length = uint32(len(train.Bytes))
	t.Stride = uint32(min(train.Stride, len(train.Bytes)))
	t.Trailer = uint32(train.Trailer)
	t.ArrivedAt = uint64(now)
	t.Local = 0
	if train.Local {
		t.Local = 1
	}
	t.Caller = uint32(train.Caller)
	o.device.machine.Call(bpf_xroce_process, unsafe.Pointer(t))
	runtime.KeepAlive(train)
}

// Close frees the responder. No other call may be running.
func (o *Own) Close() error { return o.device.Close() }
