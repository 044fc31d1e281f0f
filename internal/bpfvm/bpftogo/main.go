// Bpftogo translates the XDP programs of a BPF object to Go, for go generate.
//
// Usage:
//
//	bpftogo OBJECT OUTPUT
package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/cilium/ebpf"

	"github.com/xroce/xroce/internal/bpfvm/translate"
)

func main() {
	if err := run(os.Args[1:], os.Getenv("GOPACKAGE")); err != nil {
		fmt.Fprintln(os.Stderr, "bpftogo:", err)
		os.Exit(1)
	}
}

func run(args []string, pkg string) error {
	if len(args) != 2 || pkg == "" {
		return errors.New("usage: //go:generate bpftogo OBJECT OUTPUT")
	}
	spec, err := ebpf.LoadCollectionSpec(args[0])
	if err != nil {
		return err
	}
	source, err := translate.Source(spec, pkg)
	if err != nil {
		return err
	}
	return os.WriteFile(args[1], source, 0o666)
}
