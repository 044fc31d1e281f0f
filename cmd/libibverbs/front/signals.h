/* What signals.c, masks.c and threads.c share. */
#pragma once

#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "front.h"

/* The kernel's own form of a signal set, which is all that a signal frame has room for. */
typedef uint64_t signal_mask;

#define SIGNAL_BIT(number) ((signal_mask)1 << ((number) - 1))

/* What a copy to or from registered memory may raise. */
#define MEMORY_FAULTS (SIGNAL_BIT(SIGSEGV) | SIGNAL_BIT(SIGBUS))

/* The C library needs its own two, for cancellation and setuid, on every thread. */
#define ALL_SIGNALS (~(SIGNAL_BIT(__SIGRTMIN) | SIGNAL_BIT(__SIGRTMIN + 1)))

/* See expect_runtime. Go unblocks it on every thread, and debuggers pass it in silence. */
#define RUNTIME_STARTED SIGPROF

/* Returns the mask as it was. */
static inline signal_mask change_mask(int how, signal_mask mask)
{
	signal_mask old = 0;

	syscall(SYS_rt_sigprocmask, how, &mask, &old, sizeof(mask));
	return old;
}

/* take_signals puts the front before the program's handlers, for good. */
HIDDEN void take_signals(void);

/* give_signal_stack sees that this thread has one. */
HIDDEN void give_signal_stack(void);

/* unblock_faults lets the core take faults, though the program may think them blocked. */
HIDDEN void unblock_faults(void);

/* reblock_faults undoes that until the next call, and returns those that it blocked. */
HIDDEN signal_mask reblock_faults(void);

/* expect_runtime precedes Go's first code on a thread, whose signals must all be blocked. */
HIDDEN void expect_runtime(void);

/* check_room_for_core gives an errno, and says why, if a limit would abort the runtime. */
HIDDEN int check_room_for_core(void);
