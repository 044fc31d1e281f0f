#include "textflag.h"

// func Acquire()
TEXT ·Acquire(SB), NOSPLIT, $0-0
	DMB	$0x9 // ISHLD
	RET

// func fullBarrier()
TEXT ·fullBarrier(SB), NOSPLIT, $0-0
	DMB	$0xb // ISH
	RET
