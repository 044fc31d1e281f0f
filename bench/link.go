package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	bpflink "github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/bench/report"
	"github.com/xroce/xroce/internal/link"
)

const (
	linkBatch = 16
	// writeHeaders is what a WRITE Only over IPv4 adds to its payload.
	writeHeaders = 74
)

// bareLink is the kernel's share of the work: one core sends frames by AF_XDP, so
// many to a system call, to an XDP program that drops them.
func bareLink(payload, batch int) trial {
	run := func(_ context.Context, l *lab) (sample report.Sample, err error) {
		dropper, err := l.dropAtB()
		if err != nil {
			return sample, err
		}
		defer dropper.Close()
		umem, err := unix.Mmap(-1, 0, link.FrameArea, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_POPULATE)
		if err != nil {
			return sample, err
		}
		defer func() { err = errors.Join(err, unix.Munmap(umem)) }()
		wire, err := l.bindAtA(umem)
		if err != nil {
			return sample, err
		}
		var frames uint64
		start := time.Now()
		for time.Since(start) < l.duration {
			for range 256 / batch {
				for range min(batch, wire.Room()) {
					copy(wire.Frame(), l.B.MAC)
					wire.Queue(payload + writeHeaders)
					frames++
				}
				wire.Flush()
			}
		}
		return latencySample(frames, payload, micros(time.Since(start))/float64(frames)), wire.Close()
	}
	return trial{name: fmt.Sprintf("bare link, %s a frame, %d a call", sizeName(payload), batch), network: bare, run: run}
}

func (l *lab) dropAtB() (attached bpflink.Link, err error) {
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Type: ebpf.XDP, AttachType: ebpf.AttachXDP, Flags: unix.BPF_F_XDP_HAS_FRAGS,
		Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, int32(link.Drop)), asm.Return()},
	})
	if err != nil {
		return nil, err
	}
	defer program.Close()
	err = l.B.Do(func() (err error) {
		attached, err = bpflink.AttachXDP(bpflink.XDPOptions{Program: program, Interface: l.B.Index, Flags: bpflink.XDPDriverMode})
		return err
	})
	return attached, err
}

// bindAtA waits for the queue, which the kernel frees a while after its last socket.
func (l *lab) bindAtA(umem []byte) (wire link.Link, err error) {
	for range 100 {
		err = l.A.Do(func() error {
			socket, err := link.BindXSK(l.A.Index, 0, umem)
			if err == nil {
				wire, err = link.NewXSK(socket, umem)
			}
			return err
		})
		if !errors.Is(err, unix.EBUSY) {
			break
		}
		time.Sleep(10 * time.Millisecond)
	}
	return wire, err
}
