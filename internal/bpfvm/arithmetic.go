package bpfvm

// Div divides as BPF does, where dividing by zero gives zero (RFC 9669, 4.1).
func Div[T Word | int32 | int64](a, b T) T {
	if b == 0 {
		return 0
	}
	return a / b
}

// Mod is the remainder, which after dividing by zero is the dividend.
func Mod[T Word | int32 | int64](a, b T) T {
	if b == 0 {
		return a
	}
	return a % b
}
