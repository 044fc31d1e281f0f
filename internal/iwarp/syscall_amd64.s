#include "textflag.h"

// func transfer(call uintptr, fd int, buffer unsafe.Pointer, length int, flags uintptr) (n int, errno unix.Errno)
TEXT ·transfer(SB), NOSPLIT, $0-56
	MOVQ call+0(FP), AX
	MOVQ fd+8(FP), DI
	MOVQ buffer+16(FP), SI
	MOVQ length+24(FP), DX
	MOVQ flags+32(FP), R10
	XORL R8, R8
	XORL R9, R9
	SYSCALL
	XORL    DX, DX
	MOVQ    AX, CX
	NEGQ    CX
	CMOVQGT CX, DX
	MOVQ    AX, n+40(FP)
	MOVQ    DX, errno+48(FP)
	RET
