package samples

import (
	. "github.com/cilium/ebpf/asm"
)

func stackAddress(r Register, offset int32) []Instruction {
	return []Instruction{Mov.Reg(r, RFP), Add.Imm(r, offset)}
}

// maps adds b to an element that a picks, of each map, and reads it back.
func (p *program) maps() {
	p.add(And.Imm(a, 3), StoreMem(RFP, -4, a, Word))
	for _, name := range []string{"array", "percpu", "hash"} {
		missing := p.label()
		p.add(stackAddress(R2, -4)...)
		p.add(LoadMapPtr(R1, 0).WithReference(name), FnMapLookupElem.Call(), JEq.Imm(R0, 0, missing))
		p.add(LoadMem(R1, R0, 4, DWord), Add.Reg(R1, b), StoreMem(R0, 4, R1, DWord), Mov.Reg(R0, R1))
		p.keep(Mov.Reg(R0, R0).WithSymbol(missing))
	}
	p.keep(LoadMapValue(R1, 0, 6).WithReference("data"), LoadMem(R0, R1, 2, DWord))
}

func (p *program) dynptrs() {
	p.add(And.Imm(a, 31), StoreMem(RFP, -24, b, DWord))
	p.add(stackAddress(R4, -16)...)
	p.keep(LoadMapValue(R1, 0, 0).WithReference("data"), Mov.Imm(R2, 16), Mov.Imm(R3, 0), FnDynptrFromMem.Call())
	p.add(append(stackAddress(R1, -16), stackAddress(R3, -24)...)...)
	p.keep(Mov.Reg(R2, a), Mov.Imm(R4, 1), Mov.Imm(R5, 0), FnDynptrWrite.Call())
	p.add(append(stackAddress(R1, -24), stackAddress(R3, -16)...)...)
	p.keep(Mov.Imm(R2, 8), Mov.Reg(R4, a), Mov.Imm(R5, 0), FnDynptrRead.Call())
	p.keep(LoadMem(R0, RFP, -24, DWord))
}

// bytes copies 8 bytes of the frame from offset a to offset b.
func (p *program) bytes() {
	p.add(StoreMem(RFP, -8, a, DWord))
	p.add(stackAddress(R3, -8)...)
	p.keep(Mov.Reg(R1, ctx), Mov.Reg(R2, a), Mov.Imm(R4, 8), FnXdpLoadBytes.Call())
	p.add(stackAddress(R3, -8)...)
	p.add(Mov.Reg(R1, ctx), Mov.Reg(R2, b), Mov.Imm(R4, 8), FnXdpStoreBytes.Call())
	p.findFrame()
	p.keep()
}

// adjust moves one end of the frame by a. It returns the new length, or the error.
func (p *program) adjust(helper BuiltinFunc) {
	p.add(JSGT.Imm32(a, 2000, "end"), Mov.Reg(R1, ctx), Mov.Reg(R2, a), helper.Call(), JNE.Imm(R0, 0, "adjusted"))
	if helper == FnXdpAdjustHead {
		// The headroom may hold anything.
		p.add(Mov.Reg(R1, ctx), Mov.Reg(R2, a), Neg.Imm(R2, 0), JSLT.Imm32(R2, 0, "measure"), helper.Call())
	}
	p.add(Mov.Reg(R1, ctx).WithSymbol("measure"), FnXdpGetBuffLen.Call(), Return().WithSymbol("adjusted"))
}
