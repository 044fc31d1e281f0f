#include "textflag.h"

// x^(2048+32) and x^(2048-32) modulo the polynomial, reflected: each half of a
// 128-bit lane times its constant is what that half is worth one block later.
DATA oneBlock<>+0(SB)/8, $0xdcb17aa4
DATA oneBlock<>+8(SB)/8, $0xb9e02b86
GLOBL oneBlock<>(SB), RODATA|NOPTR, $16

#define FOLD(offset, lanes) \
	VPCLMULQDQ $0x00, Z4, lanes, Z5; \
	VPCLMULQDQ $0x11, Z4, lanes, lanes; \
	VPTERNLOGQ $0x96, offset(SI), Z5, lanes

// func foldBlocks(sum uint32, first *byte, blocks int) uint32
TEXT ·foldBlocks(SB), NOSPLIT, $256-28
	MOVL sum+0(FP), AX
	MOVQ first+8(FP), SI
	MOVQ blocks+16(FP), CX
	VBROADCASTI32X4 oneBlock<>(SB), Z4
	VMOVD AX, X0
	VPXORQ (SI), Z0, Z0
	VMOVDQU64 64(SI), Z1
	VMOVDQU64 128(SI), Z2
	VMOVDQU64 192(SI), Z3
	DECQ CX

block:
	ADDQ $256, SI
	FOLD(0, Z0)
	FOLD(64, Z1)
	FOLD(128, Z2)
	FOLD(192, Z3)
	DECQ CX
	JNZ  block

	// The one block that is left has the CRC of them all.
	VMOVDQU64 Z0, (SP)
	VMOVDQU64 Z1, 64(SP)
	VMOVDQU64 Z2, 128(SP)
	VMOVDQU64 Z3, 192(SP)
	VZEROUPPER
	XORL AX, AX

word:
	CRC32Q (SP)(CX*8), AX
	INCQ   CX
	CMPQ   CX, $32
	JB     word
	MOVL   AX, ret+24(FP)
	RET
