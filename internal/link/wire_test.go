package link

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"testing"
	"time"

	"github.com/cilium/ebpf/asm"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/testenv"
)

const (
	etherType  = 0x88b5 // Set aside for experiments.
	headerSize = 14
	patience   = 20 * time.Second
)

func must(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func newUMEM(tb testing.TB) []byte {
	umem, err := unix.Mmap(-1, 0, FrameArea, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	must(tb, err)
	tb.Cleanup(func() { must(tb, unix.Munmap(umem)) })
	return umem
}

// wireLinks opens each kind of link in the calling thread's namespace.
var wireLinks = map[string]func(tb testing.TB, ifindex int) Link{
	"xsk": func(tb testing.TB, ifindex int) Link {
		umem := newUMEM(tb)
		socket, err := BindXSK(ifindex, 0, umem)
		must(tb, err)
		link, err := NewXSK(socket, umem)
		must(tb, err)
		return link
	},
	"packet": func(tb testing.TB, ifindex int) Link {
		socket, err := BindPacket(ifindex)
		must(tb, err)
		return NewPacket(socket)
	},
}

// A rig is a link from one host to another.
type rig struct {
	Link
	tb       testing.TB
	from, to *testenv.Host
	capacity int
}

func newRig(tb testing.TB, kind string, mtu int) *rig {
	pair := testenv.StartPair(tb, testenv.Options{MTU: mtu})
	return rigBetween(tb, kind, pair.A, pair.B)
}

func rigBetween(tb testing.TB, kind string, from, to *testenv.Host) *rig {
	r := &rig{tb: tb, from: from, to: to}
	must(tb, r.from.Do(func() error {
		r.Link = wireLinks[kind](tb, r.from.Index)
		return nil
	}))
	tb.Cleanup(func() { must(tb, r.Close()) })
	r.capacity = r.Room()
	return r
}

func eachWire(t *testing.T, mtu int, test func(t *testing.T, r *rig)) {
	for kind := range wireLinks {
		t.Run(kind, func(t *testing.T) { test(t, newRig(t, kind, mtu)) })
	}
}

// fill makes a frame whose every byte depends on its serial number.
func (r *rig) fill(frame []byte, serial int) []byte {
	for i := range frame {
		frame[i] = byte(serial + i + i>>8)
	}
	copy(frame, r.to.MAC)
	binary.BigEndian.PutUint16(frame[headerSize-2:], etherType)
	return frame
}

func (r *rig) queue(serial, size int) { r.Queue(len(r.fill(r.Frame()[:size], serial))) }

// flush tries until the link has given up every frame.
func (r *rig) flush() {
	r.tb.Helper()
	for deadline := time.Now().Add(patience); !r.Flush(); {
		if time.Now().After(deadline) {
			r.tb.Fatal("the link still holds frames")
		}
	}
}

// drain flushes until the link is empty and has all its room back.
func (r *rig) drain() {
	r.tb.Helper()
	for deadline := time.Now().Add(patience); !r.Flush() || !r.Drained() || r.Room() != r.capacity; {
		if time.Now().After(deadline) {
			r.tb.Fatalf("room for %d of %d frames", r.Room(), r.capacity)
		}
	}
}

func (r *rig) change(host *testenv.Host, change func(netlink.Link) error) {
	r.tb.Helper()
	must(r.tb, host.Do(func() error {
		return change(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: host.Index}})
	}))
}

func networkOrder(v uint16) uint16 {
	return binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, v))
}

// listen returns a function that checks the next frame to reach the far host.
func (r *rig) listen() func(serial, size int) {
	var fd int
	must(r.tb, r.to.Do(func() (err error) {
		fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, int(networkOrder(etherType)))
		return err
	}))
	socket := os.NewFile(uintptr(fd), "listener")
	r.tb.Cleanup(func() { socket.Close() })
	must(r.tb, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, sendBuffer))
	got, want := make([]byte, MaxFrame+1), make([]byte, MaxFrame)
	return func(serial, size int) {
		r.tb.Helper()
		must(r.tb, socket.SetReadDeadline(time.Now().Add(patience)))
		n, err := socket.Read(got)
		must(r.tb, err)
		if !bytes.Equal(got[:n], r.fill(want[:size], serial)) {
			r.tb.Fatalf("frame %d of %d bytes: got another, of %d", serial, size, n)
		}
	}
}

func TestFullBatchesArriveIntact(t *testing.T) {
	// These end on both sides of the chunk boundaries, for several colours.
	sizes := []int{60, 1102, 2176, 2177, 4095, 4096, 4097, 4174, 8192, 8193, MaxFrame}
	eachWire(t, MaxFrame, func(_ *testing.T, r *rig) {
		expect := r.listen()
		for first := 0; first < 2*ringSize; first += r.capacity {
			for i := first; i < first+r.capacity; i++ {
				r.queue(i, sizes[i%len(sizes)])
			}
			r.drain()
			for i := first; i < first+r.capacity; i++ {
				expect(i, sizes[i%len(sizes)])
			}
		}
	})
}

func TestOneFlushSendsAFullBatch(t *testing.T) {
	eachWire(t, MaxFrame, func(t *testing.T, r *rig) {
		for i := range r.capacity {
			r.queue(i, MaxFrame)
		}
		if room, sent := r.Room(), r.Flush(); room != 0 || !sent {
			t.Errorf("room for %d more, all sent: %t", room, sent)
		}
	})
}

func TestOversizedFrameIsLostAlone(t *testing.T) {
	eachWire(t, 1500, func(_ *testing.T, r *rig) {
		expect := r.listen()
		for i, size := range []int{100, 5000, 200, 5000} {
			r.queue(i, size)
		}
		r.drain()
		expect(0, 100)
		expect(2, 200)
	})
}

func TestOutageLosesFramesAndNoRoom(t *testing.T) {
	for name, end := range map[string]int{"down": 0, "no carrier": 1} {
		t.Run(name, func(t *testing.T) {
			eachWire(t, 0, func(_ *testing.T, r *rig) {
				host := []*testenv.Host{r.from, r.to}[end]
				r.change(host, netlink.LinkSetDown)
				for i := range ringSize {
					r.queue(i, 5000)
					r.queue(i, 60)
					r.drain()
				}
				r.change(host, netlink.LinkSetUp)
				expect := r.listen()
				r.queue(7, 100)
				r.drain()
				expect(7, 100)
			})
		})
	}
}

func TestDeletedInterfaceSwallowsFrames(t *testing.T) {
	eachWire(t, 0, func(_ *testing.T, r *rig) {
		r.queue(0, 60)
		r.drain()
		r.change(r.from, netlink.LinkDel)
		for i := range ringSize {
			r.queue(i, 5000)
			r.drain()
		}
	})
}

func TestSendingDoesNotAllocate(t *testing.T) {
	eachWire(t, 0, func(t *testing.T, r *rig) {
		if n := testing.AllocsPerRun(100, func() { r.queue(0, 4174); r.drain() }); n != 0 {
			t.Errorf("%v allocations a frame", n)
		}
	})
}

func TestTakenQueueIsBusy(t *testing.T) {
	host := newRig(t, "xsk", 0).from
	err := host.Do(func() error {
		_, err := BindXSK(host.Index, 0, newUMEM(t))
		return err
	})
	if !errors.Is(err, unix.EBUSY) {
		t.Errorf("got %v, want EBUSY", err)
	}
}

func TestPacketSocketCannotListen(t *testing.T) {
	r := newRig(t, "xsk", 0)
	var socket *os.File
	must(t, r.to.Do(func() (err error) {
		socket, err = BindPacket(r.to.Index)
		return err
	}))
	defer socket.Close()
	fd := int(socket.Fd())
	if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_DETACH_FILTER, 0); !errors.Is(err, unix.EPERM) {
		t.Errorf("removing the filter: got %v, want EPERM", err)
	}
	must(t, unix.Bind(fd, &unix.SockaddrLinklayer{Ifindex: r.to.Index, Protocol: networkOrder(unix.ETH_P_ALL)}))
	expect := r.listen()
	r.queue(0, 60)
	r.drain()
	expect(0, 60)
	if n, _, err := unix.Recvfrom(fd, make([]byte, 60), unix.MSG_DONTWAIT); !errors.Is(err, unix.EAGAIN) {
		t.Errorf("received %d bytes, %v", n, err)
	}
}

func benchmark(b *testing.B, link Link, to net.HardwareAddr, size, batch int) {
	b.SetBytes(int64(size))
	for i := 1; b.Loop(); i++ {
		for link.Room() == 0 {
			link.Flush()
		}
		copy(link.Frame(), to)
		link.Queue(size)
		if i%batch == 0 {
			link.Flush()
		}
	}
}

// BenchmarkLink times one frame, from Queue to an XDP program that drops it.
func BenchmarkLink(b *testing.B) {
	dropAll := loadProgram(b, asm.Instructions{asm.Mov.Imm(asm.R0, int32(Drop)), asm.Return()})
	for _, kind := range []string{"xsk", "packet", "local"} {
		for _, c := range []struct{ size, batch int }{{138, 1}, {138, 32}, {4174, 32}, {8290, 32}} {
			b.Run(fmt.Sprintf("%s/size=%d/batch=%d", kind, c.size, c.batch), func(b *testing.B) {
				if kind == "local" {
					benchmark(b, newLocal(b, dropAll), nil, c.size, c.batch)
					return
				}
				r := newRig(b, kind, 0)
				r.change(r.to, func(l netlink.Link) error { return netlink.LinkSetXdpFd(l, dropAll.FD()) })
				benchmark(b, r.Link, r.to.MAC, c.size, c.batch)
			})
		}
	}
}
