package translate

import (
	"fmt"

	"github.com/cilium/ebpf/asm"
)

func (f *file) loadImmediate(ins asm.Instruction) (string, error) {
	dst, name := register(ins.Dst), ins.Reference()
	switch {
	case ins.IsLoadOfFunctionPointer():
		return fmt.Sprintf("%s = %d // %s", dst, indexOf(&f.callbacks, name), name), nil
	case ins.Src == asm.PseudoMapFD:
		return fmt.Sprintf("%s = c.Maps[%d].Handle() // %s", dst, indexOf(&f.maps, name), name), nil
	case ins.Src == asm.PseudoMapValue:
		return fmt.Sprintf("%s = c.Maps[%d].Base() + %d // %s", dst, indexOf(&f.maps, name), uint64(ins.Constant)>>32, name), nil
	case ins.Src == 0 && name == "":
		return dst + " = " + integer{bits: 64}.constant(ins.Constant), nil
	}
	return "", errUnknown
}

func address(base asm.Register, offset int16) string {
	if offset == 0 {
		return register(base)
	}
	return fmt.Sprintf("%s%+d", register(base), offset)
}

// The verifier turns a 32-bit load of these fields of an xdp_md into one of a pointer.
var contextPointers = map[int16]string{0: "c.Data", 4: "c.DataEnd"}

func access(ins asm.Instruction) (string, error) {
	class, mode := ins.OpCode.Class(), ins.OpCode.Mode()
	t := integer{8 * ins.OpCode.Size().Sizeof(), mode == asm.MemSXMode}
	switch {
	case class == asm.LdXClass && (mode == asm.MemMode || mode == asm.MemSXMode):
		dst := register(ins.Dst)
		load := fmt.Sprintf("%s = vm.Load[%s](%s)", dst, t, address(ins.Src, ins.Offset))
		if field := contextPointers[ins.Offset]; field != "" && t == (integer{bits: 32}) {
			return fmt.Sprintf("if %s == c.Context {\n%s = %s\n} else {\n%s\n}", register(ins.Src), dst, field, load), nil
		}
		return load, nil
	case class == asm.StClass && mode == asm.MemMode:
		return fmt.Sprintf("vm.Store[%s](%s, %s)", t, address(ins.Dst, ins.Offset), t.constant(ins.Constant)), nil
	case class == asm.StXClass && mode == asm.MemMode:
		return fmt.Sprintf("vm.Store[%s](%s, %s)", t, address(ins.Dst, ins.Offset), register(ins.Src)), nil
	case class == asm.StXClass && mode == asm.AtomicMode:
		return atomic(ins, t)
	}
	return "", errUnknown
}

var atomics = map[asm.AtomicOp]struct {
	name    string
	fetches bool
}{
	asm.AddAtomic: {"Add", false}, asm.AndAtomic: {"And", false}, asm.OrAtomic: {"Or", false}, asm.XorAtomic: {"Xor", false},
	asm.FetchAdd: {"Add", true}, asm.FetchAnd: {"And", true}, asm.FetchOr: {"Or", true}, asm.FetchXor: {"Xor", true},
	asm.Xchg: {"Swap", true},
}

func atomic(ins asm.Instruction, t integer) (string, error) {
	at, src := address(ins.Dst, ins.Offset), register(ins.Src)
	if ins.OpCode.AtomicOp() == asm.CmpXchg {
		return fmt.Sprintf("r0 = vm.CompareSwap[%s](%s, r0, %s)", t, at, src), nil
	}
	op, ok := atomics[ins.OpCode.AtomicOp()]
	if !ok {
		return "", errUnknown
	}
	call := fmt.Sprintf("vm.%s[%s](%s, %s)", op.name, t, at, src)
	if op.fetches {
		return src + " = " + call, nil
	}
	return call, nil
}
