package translate

import (
	"errors"
	"fmt"
	"io"
	"path"

	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/btf"
)

var errUnknown = errors.New("no such instruction is translated")

// A function is one BPF function of a file. Positions count raw instructions.
type function struct {
	*file
	symbols map[string]int
	targets map[int]bool
	loops   bool
}

// The race detector and checkptr know only Go's heap, so here they would only cost time.
const prologue = `
//go:norace
//go:nocheckptr
func %s(c *vm.CPU, r10, r1, r2, r3, r4, r5 uint64) (r0 uint64) {
var r6, r7, r8, r9 uint64
_, _, _, _ = r6, r7, r8, r9
`

func (f *file) writeFunction(w io.Writer, name string) error {
	fn := &function{file: f, symbols: map[string]int{}, targets: map[int]bool{}}
	code := f.functions[name]
	for it := code.Iterate(); it.Next(); {
		fn.symbols[it.Ins.Symbol()] = int(it.Offset)
	}
	// A label may come before its first jump, and Go allows none that is unused.
	statements := make([]string, len(code))
	for it := code.Iterate(); it.Next(); {
		var err error
		if statements[it.Index], err = fn.statement(*it.Ins, int(it.Offset)); err != nil {
			return fmt.Errorf("instruction %d (%v): %w", it.Offset, *it.Ins, err)
		}
	}

	fmt.Fprintf(w, prologue, goName(name))
	if fn.loops {
		fmt.Fprintln(w, "loops := 0")
	}
	var source string
	for it := code.Iterate(); it.Next(); {
		if line, ok := it.Ins.Source().(*btf.Line); ok && line.LineNumber() != 0 {
			source = fmt.Sprintf(" // %s:%d", path.Base(line.FileName()), line.LineNumber())
		}
		if fn.targets[int(it.Offset)] {
			fmt.Fprintf(w, "L%d:%s\n", it.Offset, source)
		}
		fmt.Fprintln(w, statements[it.Index])
	}
	fmt.Fprintln(w, "}")
	return nil
}

func (fn *function) statement(ins asm.Instruction, position int) (string, error) {
	switch class := ins.OpCode.Class(); {
	case class.IsALU():
		return fn.arithmetic(ins)
	case class.IsJump():
		return fn.jump(ins, position)
	case ins.OpCode.IsDWordLoad():
		return fn.loadImmediate(ins)
	default:
		return access(ins)
	}
}

func register(r asm.Register) string { return fmt.Sprintf("r%d", uint8(r)) }

// An integer is the Go type in which an instruction works.
type integer struct {
	bits   int
	signed bool
}

func integerOf(ins asm.Instruction, signed bool) integer {
	if class := ins.OpCode.Class(); class == asm.ALUClass || class == asm.Jump32Class {
		return integer{32, signed}
	}
	return integer{64, signed}
}

func (t integer) String() string {
	if t.signed {
		return fmt.Sprint("int", t.bits)
	}
	return fmt.Sprint("uint", t.bits)
}

// from converts a register to the type.
func (t integer) from(r asm.Register) string {
	if t == (integer{bits: 64}) {
		return register(r)
	}
	return fmt.Sprintf("%s(%s)", t, register(r))
}

// constant writes an immediate, which is signed whatever the type.
func (t integer) constant(value int64) string {
	if t.signed {
		return fmt.Sprint(value)
	}
	return fmt.Sprintf("%#x", uint64(value)&(1<<t.bits-1))
}

// operand is the instruction's second.
func (t integer) operand(ins asm.Instruction) string {
	if ins.OpCode.Source() == asm.RegSource {
		return t.from(ins.Src)
	}
	return t.constant(ins.Constant)
}

// assign sets a register to a value of the type, with zeros above it.
func (t integer) assign(r asm.Register, value string) string {
	if t.signed && t.bits < 64 {
		value = fmt.Sprintf("%s(%s)", integer{bits: t.bits}, value)
	}
	if t != (integer{bits: 64}) {
		value = fmt.Sprintf("uint64(%s)", value)
	}
	return register(r) + " = " + value
}
