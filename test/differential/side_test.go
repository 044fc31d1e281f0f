package differential_test

import (
	"errors"
	"net/netip"
	"os"
	"runtime"
	"testing"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/roce/responder"
	"github.com/xroce/xroce/internal/roce/setup"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/test/rig"
)

const (
	slot maps.Slot = 3
	// The MRs in device memory are in a segment of their own.
	segment     maps.Segment = 5
	segmentSize              = 2 * maps.PageSize
	vlan        wire.VLAN    = 7
)

var (
	ours   = [2]netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")}
	peers  = [2]netip.Addr{netip.MustParseAddr("192.0.2.2"), netip.MustParseAddr("2001:db8::2")}
	others = [2]netip.Addr{netip.MustParseAddr("192.0.2.3"), netip.MustParseAddr("2001:db8::3")}
	groups = [2]netip.Addr{netip.MustParseAddr("239.1.2.3"), netip.MustParseAddr("ff0e::1:2:3")}
)

// A side is one of the two responders, with one context.
type side struct {
	*setup.Settings
	*maps.State
	program  *ebpf.Program // only in the kernel
	receive  func(frame, out []byte) (link.Verdict, int, error)
	counters func() (map[string]uint64, error)
	// rang reports whether the doorbell has rung since it was last called.
	rang   func() bool
	local  link.Link
	memory []byte
	out    [2 * link.MaxFrame]byte
}

func must(err error) {
	if err != nil {
		panic(err)
	}
}

func closeLater(tb testing.TB, object interface{ Close() error }) {
	tb.Cleanup(func() { must(object.Close()) })
}

func inKernel(tb testing.TB) *side {
	stayOnOneCPU(tb)
	device := rig.Must(loader.Load())
	closeLater(tb, device)
	context := rig.Must(device.NewContext(slot, loader.Owner{Queue: -1}))
	closeLater(tb, context)
	s := &side{
		Settings: device.Settings, counters: device.Counters, program: rig.Must(device.Program(loader.Native)),
		local: link.NewLocal(rig.Must(loader.Duplicate(device.Local.FD())), maps.NewTicket(slot, context.Secret)),
	}
	s.receive = func(frame, out []byte) (link.Verdict, int, error) { return link.TestRun(s.program.FD(), frame, out) }
	s.rang = func() bool {
		defer s.Doorbell.Answer()
		for {
			ready, err := unix.Poll([]unix.PollFd{{Fd: int32(s.Doorbell.FD()), Events: unix.POLLIN}}, 0)
			if !errors.Is(err, unix.EINTR) {
				return rig.Must(ready, err) > 0
			}
		}
	}
	s.open(tb, rig.Must(context.Files()), rig.Must(context.AddSegment(segment, segmentSize)))
	return s
}

// stayOnOneCPU gives the kernel's responder one workspace, as a lone caller has in
// the process. What a frame leaves there decides whether the next counts as a stream.
func stayOnOneCPU(tb testing.TB) {
	runtime.LockOSThread()
	var allowed, one unix.CPUSet
	must(unix.SchedGetaffinity(0, &allowed))
	for cpu := 0; one.Count() == 0; cpu++ {
		if allowed.IsSet(cpu) {
			one.Set(cpu)
		}
	}
	must(unix.SchedSetaffinity(0, &one))
	tb.Cleanup(func() {
		must(unix.SchedSetaffinity(0, &allowed))
		runtime.UnlockOSThread()
	})
}

func inProcess(tb testing.TB) *side {
	device := rig.Must(responder.New())
	closeLater(tb, device)
	rung := false
	context, files, err := device.NewContext(slot, func() { rung = true })
	must(err)
	closeLater(tb, context)
	s := &side{Settings: device.Settings, counters: device.Counters, receive: device.Receive, local: context.Local()}
	s.rang = func() bool {
		defer func() { rung = false }()
		return rung
	}
	s.open(tb, files, rig.Must(context.AddSegment(segment, segmentSize)))
	return s
}

func (s *side) open(tb testing.TB, files maps.Files, memory *os.File) {
	s.State = rig.Must(maps.Open(slot, files))
	s.memory = rig.Must(maps.MapSegment(memory, segmentSize))
	tb.Cleanup(func() { must(errors.Join(unix.Munmap(s.memory), memory.Close(), s.local.Close(), s.Close())) })
	for family := range ours {
		must(s.AddAddress(ours[family], vlan))
		must(s.SetGroup(groups[family], []wire.QPN{slot.QPN(qpIndex), slot.QPN(qpIndex + 1), (slot + 1).QPN(0)}))
	}
	must(s.FreezeClock(1))
}
