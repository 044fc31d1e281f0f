// Package responder runs the XDP program's responder in this process, with no
// privilege and no bpf system call. It is the same bytecode, which go generate has
// translated into program.go, on the same records.
package responder

//go:generate go run github.com/xroce/xroce/internal/bpfvm/bpftogo ../../../bpf/xroce_bpfel.o program.go
