// Package samples has small XDP programs that use every kind of instruction and
// helper. Each takes two operands from its frame, and writes its results there.
package samples

import (
	"fmt"

	"github.com/cilium/ebpf"
	. "github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/btf"
)

// FrameLen has room for the operands and all results.
const FrameLen = 1024

// These hold the context, the frame and the operands throughout.
const ctx, frame, a, b = R6, R7, R8, R9

// A program is one under construction.
type program struct {
	code    Instructions
	results int16
	labels  int
}

func (p *program) add(code ...Instruction) { p.code = append(p.code, code...) }

// keep adds code, and then writes R0 to the frame.
func (p *program) keep(code ...Instruction) {
	p.add(code...)
	p.add(StoreMem(frame, 16+8*p.results, R0, DWord))
	p.results++
}

func (p *program) label() string {
	p.labels++
	return fmt.Sprint("label", p.labels)
}

// findFrame sets its register, which a helper that resizes the frame spoils.
func (p *program) findFrame() {
	p.add(LoadMem(frame, ctx, 0, Word), LoadMem(R1, ctx, 4, Word), Mov.Reg(R2, frame), Add.Imm(R2, FrameLen/2), JGT.Reg(R2, R1, "end"))
}

func function(name string, first Instruction) Instruction {
	prototype := &btf.FuncProto{Return: &btf.Int{Name: "int", Size: 4, Encoding: btf.Signed}}
	return btf.WithFuncMetadata(first.WithSymbol(name), &btf.Func{Name: name, Type: prototype})
}

func build(name string, body func(*program), functions ...Instruction) *ebpf.ProgramSpec {
	p := &program{}
	p.add(function(name, Mov.Reg(ctx, R1)))
	p.findFrame()
	p.add(LoadMem(a, frame, 0, DWord), LoadMem(b, frame, 8, DWord))
	body(p)
	p.add(Mov.Imm(R0, 2).WithSymbol("end"), Return())
	p.add(functions...)
	return &ebpf.ProgramSpec{Name: name, Type: ebpf.XDP, License: "Dual MIT/GPL", Instructions: p.code}
}

// Spec returns the programs and their maps.
func Spec() *ebpf.CollectionSpec {
	spec := &ebpf.CollectionSpec{Programs: map[string]*ebpf.ProgramSpec{}, Maps: map[string]*ebpf.MapSpec{
		"array":  {Type: ebpf.Array, KeySize: 4, ValueSize: 12, MaxEntries: 3},
		"percpu": {Type: ebpf.PerCPUArray, KeySize: 4, ValueSize: 12, MaxEntries: 3},
		"hash":   {Type: ebpf.Hash, KeySize: 4, ValueSize: 12, MaxEntries: 3},
		"data":   {Type: ebpf.Array, KeySize: 4, ValueSize: 16, MaxEntries: 1, Contents: []ebpf.MapKV{{Key: uint32(0), Value: []byte("sixteen  bytes..")}}},
	}}
	add := func(name string, body func(*program), functions ...Instruction) {
		spec.Programs[name] = build(name, body, functions...)
	}
	for _, op := range []ALUOp{Add, Sub, Mul, Div, SDiv, Mod, SMod, Or, And, Xor, Mov, LSh, RSh, ArSh} {
		add(op.String(), func(p *program) { p.binary(op) })
	}
	for _, op := range []JumpOp{JEq, JNE, JSet, JGT, JGE, JLT, JLE, JSGT, JSGE, JSLT, JSLE} {
		add(op.String(), func(p *program) { p.compare(op) })
	}
	for name, body := range map[string]func(*program){
		"unary": (*program).unary, "memory": (*program).memory, "atomics": (*program).atomics, "loops": (*program).loops,
		"maps": (*program).maps, "dynptrs": (*program).dynptrs, "bytes": (*program).bytes,
		"head": func(p *program) { p.adjust(FnXdpAdjustHead) }, "tail": func(p *program) { p.adjust(FnXdpAdjustTail) },
	} {
		add(name, body)
	}
	add("calls", (*program).calls, called...)
	add("ordered", (*program).ordered)
	return spec
}
