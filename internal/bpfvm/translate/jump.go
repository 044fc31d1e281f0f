package translate

import (
	"errors"
	"fmt"
	"reflect"
	"strings"

	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/btf"

	"github.com/xroce/xroce/internal/bpfvm"
)

var comparisons = map[asm.JumpOp]struct {
	format string
	signed bool
}{
	asm.JEq: {"%s == %s", false}, asm.JNE: {"%s != %s", false}, asm.JSet: {"%s&%s != 0", false},
	asm.JGT: {"%s > %s", false}, asm.JGE: {"%s >= %s", false}, asm.JLT: {"%s < %s", false}, asm.JLE: {"%s <= %s", false},
	asm.JSGT: {"%s > %s", true}, asm.JSGE: {"%s >= %s", true}, asm.JSLT: {"%s < %s", true}, asm.JSLE: {"%s <= %s", true},
}

func (fn *function) jump(ins asm.Instruction, position int) (string, error) {
	op := ins.OpCode.JumpOp()
	switch {
	case op == asm.Exit:
		return "return", nil
	case ins.IsFunctionCall():
		return fn.call(ins.Reference())
	case ins.IsBuiltinCall():
		return callHelper(asm.BuiltinFunc(ins.Constant))
	case ins.IsKfuncCall():
		return "", errors.New("a kfunc exists only in the kernel")
	case op == asm.Ja:
		return fn.goTo(ins, position), nil
	case op == asm.JCOND: // may_goto
		fn.loops = true
		return fmt.Sprintf("if loops++; loops > vm.MaxLoops {\n%s\n}", fn.goTo(ins, position)), nil
	}
	comparison, ok := comparisons[op]
	if !ok {
		return "", errUnknown
	}
	t := integerOf(ins, comparison.signed)
	return fmt.Sprintf("if "+comparison.format+" {\n%s\n}", t.from(ins.Dst), t.operand(ins), fn.goTo(ins, position)), nil
}

func (fn *function) goTo(ins asm.Instruction, position int) string {
	target := position + 1 + int(ins.Offset)
	if ins.Reference() != "" {
		target = fn.symbols[ins.Reference()]
	} else if ins.OpCode.Class() == asm.Jump32Class && ins.OpCode.JumpOp() == asm.Ja {
		target = position + 1 + int(ins.Constant)
	}
	fn.targets[target] = true
	return fmt.Sprint("goto L", target)
}

const maxArguments = 5

var argumentRegisters = []string{"r1", "r2", "r3", "r4", "r5"}

func (fn *function) call(name string) (string, error) {
	callee := fn.functions[name]
	if len(callee) == 0 {
		return "", fmt.Errorf("the program lacks the function %q", name)
	}
	// Passing a stale register would make Go keep it. Only a global function is sure
	// to take what it declares.
	arguments := append([]string{}, argumentRegisters...)
	if declared := btf.FuncMetadata(&callee[0]); declared != nil && declared.Linkage == btf.GlobalFunc {
		prototype, _ := btf.As[*btf.FuncProto](declared.Type)
		for i := len(prototype.Params); i < maxArguments; i++ {
			arguments[i] = "0"
		}
	}
	return fmt.Sprintf("r0 = %s(c, r10-vm.StackFrame, %s)", goName(name), strings.Join(arguments, ", ")), nil
}

var cpuType = reflect.TypeFor[*bpfvm.CPU]()

func callHelper(helper asm.BuiltinFunc) (string, error) {
	if helper == asm.FnLoop {
		return "r0 = c.Loop(callback(r2), r10-vm.StackFrame, r1, r3, r4)", nil
	}
	name := strings.TrimPrefix(helper.String(), "Fn")
	method, ok := cpuType.MethodByName(name)
	if !ok {
		return "", fmt.Errorf("this helper needs a method %s of bpfvm.CPU", name)
	}
	return fmt.Sprintf("r0 = c.%s(%s)", name, strings.Join(argumentRegisters[:method.Type.NumIn()-1], ", ")), nil
}
