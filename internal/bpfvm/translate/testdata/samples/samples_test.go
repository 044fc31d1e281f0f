package samples_test

import (
	"bytes"
	"encoding/binary"
	"math"
	"runtime"
	"testing"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/bpfvm"
	"github.com/xroce/xroce/internal/bpfvm/translate/testdata/samples"
)

var operands = []int64{
	0, 1, 2, 7, 8, 9, 15, 16, 31, 32, 63, 64, 0x80, 1010, 1011, 1016, 1017, 0x8000, 0xffff, 0x10000, -1, -8, -216, -217, -1010, -1011,
	math.MaxInt32, math.MinInt32, 1 << 31, math.MaxUint32, 1 << 32, 1<<32 + 7, math.MaxInt64, math.MinInt64, 0x0123456789abcdef,
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%+v", err)
	}
}

// The test of package translate supplies mapNames and programs.
func TestSamples(t *testing.T) {
	// A per-CPU map must have one CPU in the kernel, as it has in the machine.
	runtime.LockOSThread()
	var allowed, one unix.CPUSet
	check(t, unix.SchedGetaffinity(0, &allowed))
	for cpu := 0; one.Count() == 0; cpu++ {
		if allowed.IsSet(cpu) {
			one.Set(cpu)
		}
	}
	check(t, unix.SchedSetaffinity(0, &one))

	kernel, err := ebpf.NewCollection(samples.Spec())
	check(t, err)
	defer kernel.Close()
	machine, err := bpfvm.New(samples.Spec(), mapNames, 1)
	check(t, err)
	defer machine.Close()
	check(t, kernel.Maps["hash"].Put(uint32(1), [3]uint32{1, 2, 3}))
	check(t, machine.Map("hash").Put(uint32(1), [3]uint32{1, 2, 3}))

	for name, program := range kernel.Programs {
		for i := range len(operands) * len(operands) {
			a, b := operands[i/len(operands)], operands[i%len(operands)]
			if !agree(t, program, machine, programs[name], a, b) {
				t.Errorf("%s differs on %#x and %#x", name, a, b)
				break
			}
		}
	}
}

func agree(t *testing.T, kernel *ebpf.Program, machine *bpfvm.Machine, translated bpfvm.Func, a, b int64) bool {
	frame := make([]byte, samples.FrameLen)
	for i := range frame {
		frame[i] = byte(i)
	}
	binary.LittleEndian.PutUint64(frame, uint64(a))
	binary.LittleEndian.PutUint64(frame[8:], uint64(b))

	options, out := &ebpf.RunOptions{Data: frame, DataOut: make([]byte, 4096)}, make([]byte, 4096)
	want, err := kernel.Run(options)
	check(t, err)
	got, n, err := machine.Run(translated, frame, out)
	check(t, err)
	if got == want && bytes.Equal(out[:n], options.DataOut) {
		return true
	}
	t.Logf("the kernel returns %d and %x\nthe translation %d and %x", int32(want), options.DataOut, int32(got), out[:n])
	return false
}
