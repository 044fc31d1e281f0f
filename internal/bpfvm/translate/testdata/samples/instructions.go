package samples

import (
	"math"

	. "github.com/cilium/ebpf/asm"
)

var immediates = []int32{0, 1, 7, 31, -1, -8, math.MaxInt32, math.MinInt32}

func (p *program) binary(op ALUOp) {
	start := Mov.Reg(R0, a)
	p.keep(start, op.Reg(R0, b))
	p.keep(start, op.Reg32(R0, b))
	p.keep(start, op.Reg(R0, R0))
	p.keep(start, op.Reg32(R0, R0))
	shifts, divides := op == LSh || op == RSh || op == ArSh, op == Div || op == SDiv || op == Mod || op == SMod
	for _, n := range immediates {
		// The verifier refuses these.
		if shifts && uint32(n) > 31 || divides && n == 0 {
			continue
		}
		p.keep(start, op.Imm(R0, n))
		p.keep(start, op.Imm32(R0, n))
	}
}

func (p *program) unary() {
	for _, ins := range []Instruction{
		Neg.Imm(R0, 0), Neg.Imm32(R0, 0), LoadImm(R0, -0x123456789abcdef, DWord), ArSh.Imm(R0, 63),
		MovSX8.Reg(R0, b), MovSX16.Reg(R0, b), MovSX32.Reg(R0, b), MovSX8.Reg32(R0, b), MovSX16.Reg32(R0, b),
	} {
		p.keep(Mov.Reg(R0, a), ins)
	}
	for _, size := range []Size{Half, Word, DWord} {
		for _, ins := range []Instruction{HostTo(LE, R0, size), HostTo(BE, R0, size), BSwap(R0, size)} {
			p.keep(Mov.Reg(R0, a), ins)
		}
	}
}

func (p *program) compare(op JumpOp) {
	// Fresh operands leave the verifier one state to follow, whichever way each jump went.
	try := func(jump func(label string) Instruction) {
		taken := p.label()
		p.add(LoadMem(a, frame, 0, DWord), LoadMem(b, frame, 8, DWord), Mov.Imm(R0, 1), jump(taken), Mov.Imm(R0, 2))
		p.keep(Add.Imm(R0, 1).WithSymbol(taken))
	}
	try(func(label string) Instruction { return op.Reg(a, b, label) })
	try(func(label string) Instruction { return op.Reg32(a, b, label) })
	for _, n := range immediates {
		try(func(label string) Instruction { return op.Imm(a, n, label) })
		try(func(label string) Instruction { return op.Imm32(a, n, label) })
	}
}

func (p *program) memory() {
	const scratch = 497 // Not aligned.
	for _, size := range []Size{Byte, Half, Word, DWord} {
		for _, offset := range []int16{0, 3, 4} {
			p.keep(LoadMem(R0, frame, offset, size))
		}
		fill, read := StoreMem(frame, scratch, a, DWord), LoadMem(R0, frame, scratch, DWord)
		p.keep(fill, StoreMem(frame, scratch, b, size), read)
		p.keep(fill, Instruction{OpCode: StoreImmOp(size), Dst: frame, Offset: scratch, Constant: -3}, read)
		if size != DWord {
			p.keep(LoadMemSX(R0, frame, 1, size))
		}
	}
}

func (p *program) atomics() {
	for _, op := range []AtomicOp{AddAtomic, AndAtomic, OrAtomic, XorAtomic, FetchAdd, FetchAnd, FetchOr, FetchXor, Xchg, CmpXchg} {
		for _, size := range []Size{Word, DWord} {
			ins := op.Mem(RFP, R1, size, -8)
			ins.Constant = int64(op >> 8)
			p.keep(StoreMem(RFP, -8, a, DWord), Mov.Reg(R0, b), Mov.Reg(R1, b), Xor.Imm(R1, 0x55), ins)
			p.keep(Mov.Reg(R0, R1))
			p.keep(LoadMem(R0, RFP, -8, DWord))
		}
	}
}

// loops jumps backwards, with may_goto and with both kinds of plain jump.
func (p *program) loops() {
	mayGoto := Instruction{OpCode: JCOND.Op(ImmSource), Offset: -1}.WithReference("done")
	p.add(And.Imm(b, 15), Mov.Reg(R0, a), LongJump("test"))
	p.add(Mul.Imm(R0, 3).WithSymbol("again"), Sub.Imm(b, 1), mayGoto)
	p.add(JEq.Imm(b, 0, "done").WithSymbol("test"), Ja.Label("again"))
	p.keep(Add.Imm(R0, 1).WithSymbol("done"))
}

// called are functions that use the same registers and stack offsets as their callers.
var called = Instructions{
	function("mix", Mov.Reg(R6, R1)), Mul.Reg(R6, R2), Add.Reg(R6, R3), Xor.Reg(R6, R4), Sub.Reg(R6, R5),
	StoreMem(RFP, -8, R6, DWord), Mov.Imm(a, 0), LoadMem(R0, RFP, -8, DWord), Return(),

	// It adds each index to its argument, and stops after 5.
	function("step", StoreMem(RFP, -8, R1, DWord)), LoadMem(R3, R2, 0, DWord), Add.Reg(R3, R1), StoreMem(R2, 0, R3, DWord),
	Mov.Imm(R0, 0), JLT.Imm(R1, 5, "stepped"), Mov.Imm(R0, 1), Return().WithSymbol("stepped"),
}

func (p *program) calls() {
	p.keep(StoreMem(RFP, -8, a, DWord), Mov.Reg(R1, a), Mov.Reg(R2, b), Mov.Imm(R3, 3), Mov.Imm(R4, 40), Mov.Imm(R5, 500), Call.Label("mix"))
	p.keep(Mov.Reg(R0, a))
	step := Instruction{OpCode: LoadImmOp(DWord), Dst: R2, Src: PseudoFunc, Constant: -1}.WithReference("step")
	p.keep(Mov.Reg(R1, b), And.Imm(R1, 0x1000007), step, Mov.Reg(R3, RFP), Add.Imm(R3, -8), Mov.Imm(R4, 0), FnLoop.Call())
	p.keep(LoadMem(R0, RFP, -8, DWord))
}

// OrderedOffsets are those of the accesses of the program called ordered, with 0 for
// its address dependency. A compiler would gladly drop, merge or pair most of them.
var OrderedOffsets = []int{400, 400, 408, 0, 416, 424, 424, 432, 424, 440, 441}

func (p *program) ordered() {
	p.keep(
		LoadMem(R0, frame, 400, DWord), LoadMem(R1, frame, 400, DWord), LoadMem(R2, frame, 408, DWord),
		Mov.Reg(R3, R2), And.Imm(R3, 0), Add.Reg(frame, R3), LoadMem(R3, frame, 416, DWord),
		StoreMem(frame, 424, R1, DWord), StoreMem(frame, 424, R2, DWord), StoreMem(frame, 432, R3, DWord),
		LoadMem(R4, frame, 424, DWord), StoreImm(frame, 440, 1, Byte), StoreImm(frame, 441, 2, Byte), Add.Reg(R0, R4),
	)
}
