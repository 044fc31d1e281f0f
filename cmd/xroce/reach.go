package main

import (
	"debug/elf"
	"fmt"
	"io/fs"
	"os"
	"slices"
)

// outOfReach says why the loader will not give a program xroce's library, if that shows in its file.
func outOfReach(program string) error {
	if info, err := os.Stat(program); err == nil && info.Mode()&(fs.ModeSetuid|fs.ModeSetgid) != 0 {
		return fmt.Errorf("%s changes its user or group, so neither it nor what it starts will see the devices; put it before `xroce run`", program)
	}
	if containsVerbs(program) {
		return fmt.Errorf("%s has its own copy of libibverbs, and will not see the devices; link it with the shared library", program)
	}
	return nil
}

// containsVerbs reports whether a program is linked statically, with libibverbs.
func containsVerbs(program string) bool {
	file, err := elf.Open(program)
	if err != nil {
		return false
	}
	defer file.Close()
	if slices.ContainsFunc(file.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		return false
	}
	symbols, _ := file.Symbols() // a stripped program does not tell
	return slices.ContainsFunc(symbols, func(s elf.Symbol) bool { return s.Name == "ibv_open_device" })
}
