package bpfvm

// Acquire orders earlier loads before all later accesses.
func Acquire()

// fullBarrier follows an atomic. Without LSE, Go's is a load-acquire and a
// store-release, which a later plain access may overtake.
func fullBarrier()
