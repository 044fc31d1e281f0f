package translate

import (
	"fmt"

	"github.com/cilium/ebpf/asm"
)

var (
	operators  = map[asm.ALUOp]string{asm.Add: "+", asm.Sub: "-", asm.Mul: "*", asm.Or: "|", asm.And: "&", asm.Xor: "^"}
	shifts     = map[asm.ALUOp]string{asm.LSh: "<<", asm.RSh: ">>", asm.ArSh: ">>"}
	divisions  = map[asm.ALUOp]string{asm.Div: "Div", asm.SDiv: "Div", asm.Mod: "Mod", asm.SMod: "Mod"}
	extensions = map[asm.ALUOp]int{asm.MovSX8: 8, asm.MovSX16: 16, asm.MovSX32: 32}
)

func (f *file) arithmetic(ins asm.Instruction) (string, error) {
	op := ins.OpCode.ALUOp()
	t := integerOf(ins, op == asm.ArSh || op == asm.SDiv || op == asm.SMod)
	a, b := t.from(ins.Dst), t.operand(ins)
	immediate := ins.OpCode.Source() == asm.ImmSource
	switch {
	case ins.Offset != 0: // a cast to or from an arena
		return "", errUnknown
	case op == asm.And && immediate && ins.Constant == 0:
		// No compiler emits this. It makes an address depend on a load, so as to order
		// later loads after that one, and Go would see through it.
		return register(ins.Dst) + " = 0\nvm.Acquire()", nil
	case op == asm.Mov && immediate:
		return register(ins.Dst) + " = " + b, nil
	case op == asm.Mov && b == register(ins.Dst):
		return "_ = " + b, nil
	case op == asm.Mov:
		return t.assign(ins.Dst, b), nil
	case op == asm.Neg:
		return t.assign(ins.Dst, "-"+a), nil
	case op == asm.Swap:
		return f.swap(ins), nil
	case extensions[op] != 0:
		return t.assign(ins.Dst, fmt.Sprintf("%s(%s)", t, integer{extensions[op], true}.from(ins.Src))), nil
	case divisions[op] != "":
		return t.assign(ins.Dst, fmt.Sprintf("vm.%s(%s, %s)", divisions[op], a, b)), nil
	case shifts[op] != "" && immediate:
		return t.assign(ins.Dst, fmt.Sprintf("%s %s %d", a, shifts[op], ins.Constant)), nil
	case shifts[op] != "":
		return t.assign(ins.Dst, fmt.Sprintf("%s %s (%s & %d)", a, shifts[op], register(ins.Src), t.bits-1)), nil
	case operators[op] != "":
		return t.assign(ins.Dst, fmt.Sprintf("%s %s %s", a, operators[op], b)), nil
	}
	return "", errUnknown
}

// swap takes the machine to be little-endian, as the bytecode is.
func (f *file) swap(ins asm.Instruction) string {
	t := integer{bits: int(ins.Constant)}
	if ins.OpCode.Class() == asm.ALUClass && ins.OpCode.Endianness() == asm.LE {
		return fmt.Sprintf("%s &= %s", register(ins.Dst), t.constant(-1))
	}
	f.usesBits = true
	return t.assign(ins.Dst, fmt.Sprintf("bits.ReverseBytes%d(%s)", t.bits, t.from(ins.Dst)))
}
