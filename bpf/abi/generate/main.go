// Generate writes package abi's constants from the enums of a BPF object.
//
// Usage:
//
//	generate OBJECT OUTPUT ENUM...
package main

import (
	"bytes"
	"errors"
	"fmt"
	"go/format"
	"os"

	"github.com/cilium/ebpf/btf"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "generate:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) < 3 {
		return errors.New("usage: generate OBJECT OUTPUT ENUM [ENUM...]")
	}
	object, output, enums := args[0], args[1], args[2:]
	types, err := btf.LoadSpec(object)
	if err != nil {
		return err
	}
	out := bytes.NewBufferString("// Code generated from bpf/core; DO NOT EDIT.\n\npackage abi\n")
	for _, name := range enums {
		var enum *btf.Enum
		if err := types.TypeByName(name, &enum); err != nil {
			return fmt.Errorf("find enum %s, which xroce.c must DESCRIBE: %w", name, err)
		}
		fmt.Fprintf(out, "\n// From enum %s.\nconst (\n", name)
		for _, v := range enum.Values {
			fmt.Fprintf(out, "%s = %d\n", v.Name, v.Value)
		}
		out.WriteString(")\n")
	}
	source, err := format.Source(out.Bytes())
	if err != nil {
		return err
	}
	return os.WriteFile(output, source, 0o666)
}
