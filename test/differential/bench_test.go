package differential_test

import (
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/test/rig"
)

// write64 returns a WRITE of 64 bytes to device memory, with the PSN 0.
func write64(s *side, service wire.Service, ack bool) []byte {
	c := newConnection(dice{rand.New(rand.NewPCG(0, 0))}, 1)
	c.family, c.loopback = 0, false
	c.qp = maps.QP{Accepts: maps.AcceptsRequests, Pd: pd, Access: allRights, Pkey: uint16(wire.DefaultPKey), Service: uint8(service), Mtu: 1024}
	c.addPaths(dice{rand.New(rand.NewPCG(0, 0))})
	c.install(s)
	template := c.envelopes[0].Template()
	return template.Frame(&wire.Header{
		Opcode: wire.Opcode(service)<<5 | 0x0a, AckReq: ack, PKey: wire.DefaultPKey, DestQPN: slot.QPN(qpIndex),
		Key: keyOf(deviceKey), Address: iova, Length: 64,
	}, make([]byte, 64))
}

func wantPlaced(b *testing.B, s *side) {
	if placed := rig.Must(s.counters())["placed_in_xdp"]; placed != uint64(b.N) {
		b.Fatalf("%d of %d WRITEs were placed", placed, b.N)
	}
}

// The kernel's figures include the system call of a test run, but for the last.
func BenchmarkWrite64(b *testing.B) {
	run := func(name string, open func(testing.TB) *side, service wire.Service, want link.Verdict) {
		b.Run(name, func(b *testing.B) {
			s := open(b)
			frame := write64(s, service, want == link.Reply)
			b.ReportAllocs()
			for b.Loop() {
				s.QPs[qpIndex].Responder.ExpectedPsn = 0
				if verdict, _, err := s.receive(frame, s.out[:]); verdict != want {
					b.Fatal(verdict, err)
				}
			}
			wantPlaced(b, s)
		})
	}
	run("RC,ACK/process", inProcess, wire.RC, link.Reply)
	run("RC,ACK/kernel", inKernel, wire.RC, link.Reply)
	run("UC/process", inProcess, wire.UC, link.Drop)
	run("UC/kernel", inKernel, wire.UC, link.Drop)

	// UC takes any PSN and leaves the frame as it is, so one test run can repeat it.
	b.Run("UC/JIT", func(b *testing.B) {
		s := inKernel(b)
		options := &ebpf.RunOptions{Data: write64(s, wire.UC, false), Repeat: uint32(b.N)}
		// A signal would start the run again.
		var all, old unix.Sigset_t
		for i := range all.Val {
			all.Val[i] = ^all.Val[i]
		}
		must(unix.PthreadSigmask(unix.SIG_SETMASK, &all, &old))
		b.ResetTimer()
		_, err := s.program.Run(options)
		b.StopTimer()
		must(errors.Join(err, unix.PthreadSigmask(unix.SIG_SETMASK, &old, nil)))
		wantPlaced(b, s)
	})
}
