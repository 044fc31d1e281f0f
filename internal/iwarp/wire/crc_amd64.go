package wire

import "golang.org/x/sys/cpu"

const (
	foldBlock = 256
	// From minFold bytes on, folding pays for the block that it leaves.
	minFold = 4 * foldBlock
)

var canFold = cpu.X86.HasAVX512F && cpu.X86.HasAVX512VPCLMULQDQ && cpu.X86.HasSSE42

// fold adds the whole blocks of a long b to a CRC, and returns the rest. Package crc32
// has carry-less multiplication only for the IEEE polynomial.
func fold(sum uint32, b []byte) (uint32, []byte) {
	if len(b) < minFold || !canFold {
		return sum, b
	}
	blocks := len(b) / foldBlock
	return ^foldBlocks(^sum, &b[0], blocks), b[blocks*foldBlock:]
}

// foldBlocks takes two blocks or more, and inverts nothing.
//
//go:noescape
func foldBlocks(sum uint32, first *byte, blocks int) uint32
