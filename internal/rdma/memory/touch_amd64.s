#include "textflag.h"

// func touch(b *byte)
TEXT ·touch(SB), NOSPLIT, $0-8
	MOVQ b+0(FP), AX
	LOCK
	ORB $0, (AX)
	RET
