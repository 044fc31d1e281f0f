//go:build !amd64

package wire

func fold(sum uint32, b []byte) (uint32, []byte) { return sum, b }
