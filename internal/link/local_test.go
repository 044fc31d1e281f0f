package link

import (
	"errors"
	"os"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"
)

const ticketWord = 0x01020304

var testTicket = [ticketSize]byte{12: 4, 3, 2, 1}

func loadProgram(tb testing.TB, instructions asm.Instructions) *ebpf.Program {
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Type: ebpf.XDP, Flags: unix.BPF_F_XDP_HAS_FRAGS, License: "Dual MIT/GPL", Instructions: instructions,
	})
	must(tb, err)
	tb.Cleanup(func() { program.Close() })
	return program
}

func newLocal(tb testing.TB, program *ebpf.Program) Link {
	fd, err := unix.FcntlInt(uintptr(program.FD()), unix.F_DUPFD_CLOEXEC, 0)
	must(tb, err)
	link := NewLocal(os.NewFile(uintptr(fd), "program"), testTicket)
	tb.Cleanup(func() { must(tb, link.Close()) })
	return link
}

// newMeter loads a program that strips a valid ticket, adds the frame's length
// to a total, and returns the frame's first byte as its verdict.
func newMeter(t *testing.T) (program *ebpf.Program, total func() int) {
	sum, err := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.Array, KeySize: 4, ValueSize: 8, MaxEntries: 1})
	must(t, err)
	t.Cleanup(func() { sum.Close() })
	program = loadProgram(t, asm.Instructions{
		asm.Mov.Reg(asm.R6, asm.R1),
		asm.Mov.Imm(asm.R7, int32(Aborted)),
		asm.LoadMem(asm.R2, asm.R6, 0, asm.Word),
		asm.LoadMem(asm.R3, asm.R6, 4, asm.Word),
		asm.Add.Imm(asm.R2, ticketSize+1),
		asm.JGT.Reg(asm.R2, asm.R3, "done"),
		asm.LoadMem(asm.R3, asm.R2, -5, asm.Word),
		asm.JNE.Imm(asm.R3, ticketWord, "done"),
		asm.LoadMem(asm.R7, asm.R2, -1, asm.Byte),
		asm.Mov.Imm(asm.R2, ticketSize),
		asm.FnXdpAdjustHead.Call(),
		asm.Mov.Reg(asm.R1, asm.R6),
		asm.FnXdpGetBuffLen.Call(),
		asm.LoadMapValue(asm.R1, sum.FD(), 0),
		asm.StoreXAdd(asm.R1, asm.R0, asm.DWord),
		asm.Mov.Reg(asm.R0, asm.R7).WithSymbol("done"),
		asm.Return(),
	})
	return program, func() int {
		var bytes uint64
		must(t, sum.Lookup(uint32(0), &bytes))
		return int(bytes)
	}
}

func TestLocalRunsFramesAndRepliesOnce(t *testing.T) {
	program, total := newMeter(t)
	link := newLocal(t, program)
	for _, c := range []struct {
		verdict    Verdict
		size, runs int
	}{
		{Drop, 60, 1},
		{Pass, 61, 1},
		{Drop, MaxFrame, 1},
		{Reply, 62, 2},
		{Reply, maxReply, 2},
	} {
		before := total()
		for link.Room() > 0 {
			link.Frame()[0] = byte(c.verdict)
			link.Queue(c.size)
		}
		if sent, got, want := link.Flush(), total()-before, batchSize*c.size*c.runs; !sent || got != want {
			t.Errorf("%+v: sent %t, the program saw %d bytes, want %d", c, sent, got, want)
		}
	}
	if n := testing.AllocsPerRun(100, func() { link.Queue(5000); link.Queue(60); link.Flush() }); n != 0 {
		t.Errorf("%v allocations a batch", n)
	}
}

func TestTestRunReturnsTheFrame(t *testing.T) {
	program, _ := newMeter(t)
	frame := make([]byte, 6000)
	frame[0], frame[len(frame)-1] = byte(Pass), 0xaa
	in, out := append(testTicket[:], frame...), make([]byte, MaxFrame)
	verdict, n, err := TestRun(program.FD(), in, out)
	if err != nil || verdict != Pass || string(out[:n]) != string(frame) {
		t.Errorf("got verdict %d, %d bytes, %v", verdict, n, err)
	}
	if _, _, err := TestRun(program.FD(), in, out[:100]); !errors.Is(err, unix.ENOSPC) {
		t.Errorf("short output: got %v, want ENOSPC", err)
	}
}
