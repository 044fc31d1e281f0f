package transport_test

import (
	"bytes"
	"os"
	"runtime"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
)

func TestSizesOnOneDevice(t *testing.T) { moveAroundEachMTU(t, rig.OneDevice(t)) }

// channelEnds counts the mappings of channels in this process.
func channelEnds() int {
	return bytes.Count(rig.Must(os.ReadFile("/proc/self/maps")), []byte("xroce channel"))
}

// awaitChannel sends until the two contexts have met. Until then, a hook may do the carrying.
func awaitChannel(c *rig.Case, a *rig.End) {
	c.Await("a channel", func() bool {
		met := channelEnds() == 2
		a.Do(verbs.SendWR{Op: verbs.Write})
		return met
	})
}

// forbid fails the calling thread's system calls that could carry a packet, for good.
func forbid(c *rig.Case) {
	filter := []unix.SockFilter{{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}}
	for _, call := range []uint32{unix.SYS_BPF, unix.SYS_SENDTO, unix.SYS_SENDMSG, unix.SYS_SENDMMSG} {
		filter = append(filter,
			unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: call, Jf: 1},
			unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)})
	}
	filter = append(filter, unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW})
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	c.Check(unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
	c.Check(unix.Prctl(unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(&program)), 0, 0))
}

func TestOneDeviceNeedsNoSystemCall(t *testing.T) {
	const rounds = 20000
	rig.OneDevice(t).Each(t, "ping-pong", func(c *rig.Case) {
		a, b := c.Connect(verbs.RC)
		round := func() (ok bool) {
			var done [1]verbs.Completion
			b.Recv(1, 0, 8)
			a.Post(send(a, 1, 8))
			for _, cq := range []*verbs.CQ{b.RecvCQ, a.SendCQ} {
				for rig.Must(cq.Poll(done[:])) == 0 {
					rig.Must(b.SendCQ.Poll(done[:]))
				}
				if done[0].Status != verbs.Success {
					return false
				}
			}
			return true
		}
		awaitChannel(c, a)
		c.ResetCounts()
		completed := make(chan int)
		go func() {
			runtime.LockOSThread() // the thread ends with the goroutine
			forbid(c)
			n := 0
			for n < rounds && round() {
				n++
			}
			completed <- n
		}()
		if n := <-completed; n != rounds {
			c.Fatalf("round %d has failed", n)
		}
		c.WantCount(c.A, "retransmits", 0)
		if n := c.Counted(c.A, "wakeups"); n > rounds/4 {
			c.Errorf("%d wake-ups in %d rounds", n, rounds)
		}
	})
}

// A full ring pauses its sender, so even a service that never resends loses nothing.
func TestOneDeviceLosesNoDatagram(t *testing.T) {
	const messages, size, grh = 4096, 1024, 40
	rig.OneDevice(t).Each(t, "UD", func(c *rig.Case) {
		c.Size = messages * (size + grh)
		cq := rig.Keep(c, rig.Must(c.B.NewCQ(messages)))
		a := c.NewEnd(c.A, verbs.QPConfig{Type: verbs.UD, SendDepth: messages})
		b := c.NewEnd(c.B, verbs.QPConfig{Type: verbs.UD, RecvDepth: messages, RecvCQ: cq})
		c.Join(a, b)
		var work []verbs.SendWR
		for i := range messages {
			pattern.Seed(i).Fill(a.Bytes(i*size, size))
			work = append(work, verbs.SendWR{Op: verbs.Send, Local: a.MR.Slice(i*size, size), Flags: verbs.Unsignaled})
			b.Recv(uint64(i), i*(size+grh), size+grh)
		}
		a.Post(work...)
		for i := range messages {
			b.Received(uint64(i), verbs.Success)
			c.Holds(b.Bytes(i*(size+grh)+grh, size), pattern.Seed(i))
		}
	})
}

// The receiver makes no call, and nothing is ever resent to wake it again.
func TestOneDeviceLeavesNothingInTheRing(t *testing.T) {
	rig.OneDevice(t).Once(t, "UC", func(c *rig.Case) {
		c.Size = 160 << 10
		a, b := c.Connect(verbs.UC)
		awaitChannel(c, a)
		for i := range uint64(50) {
			before := c.Counted(c.B, "rx_packets")
			a.Do(write(a, b, i, 0, c.Size))
			c.Await("every packet", func() bool { return c.Counted(c.B, "rx_packets")-before >= c.Size/int(wire.MaxMTU) })
		}
	})
}

func TestContextReachesItself(t *testing.T) {
	w := rig.OneDevice(t)
	w.B = w.A
	moveAroundEachMTU(t, w)
}

// Slots are given out again, and each new context has a channel of its own.
func TestContextsComeAndGo(t *testing.T) {
	w := rig.OneDevice(t)
	for range 40 {
		next := *w.B
		next.Device = xrocetest.Open(t, w.A.Host)
		next.PD = rig.Must(next.NewPD())
		(&rig.World{A: w.A, B: &next}).Once(t, "WRITE", func(c *rig.Case) {
			a, b := c.Connect(verbs.RC)
			awaitChannel(c, a)
			a.Do(write(a, b, 7, 0, 5000))
			b.Synchronize()
			c.Holds(b.Bytes(0, 5000), 7)
		})
		if err := next.Close(); err != nil {
			t.Fatal(err)
		}
		xrocetest.Eventually(t, "the end of the channel", func() bool { return channelEnds() == 0 })
	}
}
