package bpfvm

// Acquire orders earlier loads before all later accesses, as this CPU always does.
func Acquire() {}

// fullBarrier has nothing to add to a locked instruction.
func fullBarrier() {}
